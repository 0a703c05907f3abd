// Logs each result of `node --test`. It prints nothing.
'use strict'

const path = require('path')
const { Log, describe, fromRoot, namer, readSelection } = require('./node_hooks.cjs')

module.exports = async function* (events) {
  const log = new Log(process.env.CTXAGENT_TESTS_LOG)
  const selection = readSelection('node.json')
  const name = namer()
  const reported = [] // The titles that lead to the test being reported, which happens in the order of definition.
  const begun = []
  const running = new Map()
  const errors = new Map()
  const withTests = new Set()
  let isComplete = true
  for await (const { type, data } of events) {
    const file = (data.file || '').replace(/^file:\/\/.*/, (url) => decodeURIComponent(url.slice(7)))
    const isFile = data.nesting === 0 && (!file || path.resolve(data.name || '') === file)
    const place = `${file}:${data.line}:${data.column}:${data.name}`
    if (type === 'test:stderr') {
      errors.set(fromRoot(file), `${errors.get(fromRoot(file)) || ''}${data.message}\n`.replace(/\n\n$/, '\n').slice(-4000))
    } else if (type === 'test:dequeue' && !isFile) {
      begun.splice(data.nesting, Infinity, data.name)
      withTests.add(file)
      running.set(place, [...(running.get(place) || []), `${fromRoot(file)}::${begun.join(' > ')}`])
      log.write('started', { id: running.get(place).at(-1) })
    } else if (type === 'test:start') {
      reported.splice(data.nesting, Infinity, data.name)
    } else if (type === 'test:pass' || type === 'test:fail') {
      const error = data.details?.error
      const message = error ? describe(error.cause ?? error) : ''
      const seconds = (data.details?.duration_ms ?? 0) / 1000
      const isSkipped = [data.skip, data.todo].some((reason) => reason !== undefined && reason !== false)
      const status = isSkipped ? 'skipped' : type === 'test:pass' ? 'passed' : 'failed'
      if (isFile) {
        // A file is reported if it fails by itself, or if it is a plain script that defines no test.
        const own = path.resolve(data.name)
        if (error && withTests.has(own)) isComplete = isComplete && error.failureType === 'subtestsFailed'
        else if (error) log.write('unloadable', { file: own, message: errors.get(fromRoot(own)) || message })
        else if (selection.wants(own) && !withTests.has(own)) log.write('result', { id: fromRoot(own), file: own, status, seconds })
        continue
      }
      withTests.add(file)
      log.write('stopped', { id: running.get(place)?.shift() })
      // A group counts only if it fails by itself, as when one of its hooks does.
      if (data.details?.type !== 'suite' || (error && error.failureType !== 'subtestsFailed')) {
        const id = name(file, [...reported.slice(0, data.nesting), data.name])
        log.write('result', { id, file, status, message, seconds })
      }
    }
  }
  log.write('reported', { complete: isComplete })
}
