// Logs each of jest's results as it comes, and again when its file is done and retries are settled.
'use strict'

const { describe, log, namer } = require('./node_hooks.cjs')

const statusOf = (result) =>
  result.status === 'failed' ? 'failed' : result.status === 'passed' && !result.failing ? 'passed' : 'skipped'

module.exports = class {
  constructor() {
    this.files = new Map()
  }

  onRunStart() {
    log.hasStarted = true
  }

  onTestCaseStart(test, started) {
    if (started.mode === 'skip' || started.mode === 'todo') return
    const file = this.fileOf(test)
    const id = file.nameStarted(test.path, [...started.ancestorTitles, started.title], file.project)
    file.ids.push(id)
    log.write('started', { id })
  }

  onTestCaseResult(test, result) {
    const file = this.fileOf(test)
    if (result.status !== 'todo') file.ids.push(this.record(test, result, file.nameFinished))
  }

  onTestResult(test, { testResults, testExecError, failureMessage }) {
    if (testExecError && !testResults.length) {
      return log.write('unloadable', { file: test.path, message: failureMessage || describe(testExecError) })
    }
    log.write('retracted', { ids: this.fileOf(test).ids })
    const name = namer()
    for (const result of testResults) {
      // Such an error comes from a hook that ran after the tests.
      const isSpoilt = testExecError && result.status === 'passed'
      this.record(test, isSpoilt ? { ...result, status: 'failed', failureMessages: [testExecError] } : result, name)
    }
  }

  onRunComplete(_, results) {
    log.isComplete = !results.wasInterrupted && !results.runExecError
  }

  getLastError() {}

  fileOf(test) {
    const { displayName, id } = test.context.config
    const key = `${id} ${test.path}`
    const project = displayName && (displayName.name || displayName)
    if (!this.files.has(key)) this.files.set(key, { project, ids: [], nameStarted: namer(), nameFinished: namer() })
    return this.files.get(key)
  }

  record(test, result, name) {
    const id = name(test.path, [...result.ancestorTitles, result.title], this.fileOf(test).project)
    const message = (result.failureMessages || []).map(describe).join('\n')
    log.write('result', { id, file: test.path, status: statusOf(result), message, seconds: (result.duration || 0) / 1000 })
    return id
  }
}
