// Every Node process loads this. It adds our reporter to the command line of jest or vitest, and holds their log.
'use strict'

const { appendFileSync, readFileSync } = require('fs')
const path = require('path')

const env = process.env
const fromRoot = (file) => path.resolve(file).replace(/^\/testbed\//, '')
const quoted = (word) => `'${word.replace(/'/g, `'\\''`)}'`

function readSelection(name) {
  const { files, done, first } = JSON.parse(readFileSync(path.join(__dirname, name), 'utf8'))
  const wants = (file) => !done.includes(fromRoot(file)) && (!files || files.includes(fromRoot(file)))
  const ranks = new Map(first.map((file, rank) => [file, rank]))
  const rank = (file) => (ranks.has(fromRoot(file)) ? ranks.get(fromRoot(file)) : first.length)
  return {
    wants,
    isNarrow: Boolean(files) || done.length > 0,
    isOrdered: first.length > 0,
    arrange: (items, fileOf) => items.filter((item) => wants(fileOf(item))).sort((a, b) => rank(fileOf(a)) - rank(fileOf(b))),
  }
}

/** Make a function that gives each test its id. Tests with the same titles are numbered. */
function namer() {
  const counts = new Map()
  return (file, titles, project) => {
    const id = `${fromRoot(file)}${project ? ` (${project})` : ''}::${titles.join(' > ')}`
    counts.set(id, (counts.get(id) || 0) + 1)
    return counts.get(id) > 1 ? `${id} (duplicate ${counts.get(id)})` : id
  }
}

/** Describe an error by its name, its message and the project's innermost frame. */
function describe(error) {
  const text = typeof error === 'string' ? error : `${error.name || 'Error'}: ${error.message}\n${error.stack || ''}`
  const frames = text.split('\n').filter((line) => /^\s+at .*\/testbed\/(?!.*node_modules)/.test(line))
  const said = typeof error === 'string' ? text.split(/\n\s+at /)[0] : `${error.name || 'Error'}: ${error.message}`
  return [said.slice(0, 8000), ...frames.slice(0, 1)].join('\n')
}

class Log {
  constructor(file) {
    this.file = file
    this.hasStarted = false
    this.isComplete = false
  }

  write(event, fields) {
    appendFileSync(this.file, `${JSON.stringify({ event, ...fields })}\n`)
  }
}

function takeOver(runner, dropped, added) {
  const given = process.argv.slice(2)
  const log = new Log(path.join(__dirname, 'logs', `${Date.now()}000-${process.pid}.${runner}`))
  const options = (env.NODE_OPTIONS || '').replace(`--require ${__filename}`, '').trim()
  const program = `${options ? `NODE_OPTIONS=${quoted(options)} ` : ''}node ${quoted(process.argv[1])}`
  appendFileSync(log.file, `${[process.cwd(), program, ...given].join('\x1f').replace(/\n/g, ' ')}\n`)
  env.CTXAGENT_TESTS_OWNER = runner
  env.PATH = (env.PATH || '').replace(`${__dirname}/bin:`, '')
  const isBailCount = (word, index) => /^(--bail|-b)$/.test(given[index - 1]) && /^\d+$/.test(word)
  const kept = given.filter((word, index) => !dropped.test(word) && !isBailCount(word, index))
  const end = kept.includes('--') ? kept.indexOf('--') : kept.length
  process.argv.splice(2, Infinity, ...kept.slice(0, end), ...added, ...kept.slice(end))
  process.on('exit', (given) => {
    const code = Number(process.exitCode || given)
    const complete = log.isComplete || (!log.hasStarted && !code)
    log.write('ended', { code, complete })
    if (complete && env.CTXAGENT_TESTS_KEEP_GOING) process.exitCode = 0
  })
  return log
}

const shared = { Log, describe, fromRoot, namer, readSelection }
const script = process.argv[1] || ''
const runner = (/\/(jest|vitest)(\.m?js)?$/.exec(script) || [])[1]
const runsNoTests = /^(--version|--help|--listTests|--showConfig|--clearCache|--init|list|bench|init)$/

if (runner && !env.CTXAGENT_TESTS_OWNER && !process.argv.some((word) => runsNoTests.test(word))) {
  const selection = (shared.selection = readSelection('selection.json'))
  const added = selection.isNarrow ? ['--passWithNoTests'] : []
  // A few tests would miss the project's threshold for coverage.
  const narrowed = selection.isNarrow ? '|--coverage(\\.enabled)?|--passWithNoTests' : ''
  const dropped = new RegExp(`^(--bail|--watch|--watchAll|--run|${runner === 'jest' ? '-b' : '-w'}${narrowed})(=.*)?$`)
  if (runner === 'jest') {
    const isSharded = process.argv.some((word) => word.startsWith('--shard'))
    if ((selection.isNarrow || selection.isOrdered) && !isSharded) added.push(`--testSequencer=${__dirname}/jest_sequencer.cjs`)
    if (selection.isNarrow) added.push('--coverage=false')
    added.push('--reporters=default', `--reporters=${__dirname}/jest_reporter.cjs`)
  } else {
    if (selection.isNarrow) added.push('--coverage.enabled=false')
    added.push('--run', '--reporter=default', `--reporter=${__dirname}/vitest_reporter.mjs`)
  }
  shared.log = takeOver(runner, dropped, [...added, '--bail=0'])
} else if (env.CTXAGENT_TESTS_OWNER === 'node' && env.NODE_TEST_CONTEXT && script) {
  // `node --test` has started this process for one file. So it is node that decides which files there are.
  if (!readSelection('node.json').wants(script)) process.exit(0)
  env.CTXAGENT_TESTS_OWNER = 'node test'
}

// vitest loads a reporter through its own module system.
if (shared.log) globalThis[Symbol.for('ctxagent')] = shared
module.exports = shared
