// Narrows and orders vitest's files, and logs each result as it comes.

const { describe, log, namer, selection } = globalThis[Symbol.for('ctxagent')]

const testsIn = (task) => (task.tasks ? task.tasks.flatMap(testsIn) : [task])
const errorsOf = (task) => (task.result?.state === 'fail' && task.result.errors) || []
const groupsOf = (task) => (task.suite && !task.suite.filepath ? [...groupsOf(task.suite), task.suite] : [])

export default class {
  ids = new Map()

  onInit(vitest) {
    this.vitest = vitest
    log.hasStarted = true
    if (!selection.isNarrow && !selection.isOrdered) return
    vitest.config.sequence.sequencer = class extends vitest.config.sequence.sequencer {
      async sort(files) {
        return selection.arrange(await super.sort(files), (file) => file.moduleId ?? file[1] ?? file)
      }
    }
  }

  onTaskUpdate(updates) {
    for (const [taskId] of updates) {
      const task = this.vitest.state.idMap.get(taskId)
      if (task?.filepath && ['pass', 'fail', 'skip'].includes(task.result?.state)) this.recordFile(task)
      else if (task && !task.tasks && task.file) this.record(task, task.file)
    }
  }

  // The name of this hook until version 3.
  onFinished() {
    this.onTestRunEnd()
  }

  onTestRunEnd() {
    if (this.hasEnded) return
    this.hasEnded = true
    const files = this.vitest.state.getFiles().filter((file) => selection.wants(file.filepath))
    log.isComplete = files.map((file) => this.recordFile(file)).every(Boolean)
  }

  /** Log all of a file's results, and tell whether none is missing. */
  recordFile(file) {
    const tests = testsIn(file)
    if (!tests.length && errorsOf(file).length) {
      log.write('unloadable', { file: file.filepath, message: errorsOf(file).map(describe).join('\n') })
    }
    return tests.map((test) => this.record(test, file)).every(Boolean) && Boolean(file.result || file.mode !== 'run')
  }

  record(test, file) {
    if (!this.ids.has(test.id)) {
      const name = namer()
      // Version 1 puts all of a file's tests in a group with no name.
      const titles = (task) => [...groupsOf(task).filter((group) => group.name), task].map((each) => each.name)
      for (const each of testsIn(file)) this.ids.set(each.id, name(file.filepath, titles(each), file.projectName))
    }
    const id = this.ids.get(test.id)
    const isMeantToRun = !['skip', 'todo'].includes(test.mode) || test.result?.state === 'skip'
    // If a group's hook fails, vitest counts its tests as skipped or passed.
    const errors = isMeantToRun ? [test, ...groupsOf(test), file].flatMap(errorsOf) : []
    const state = errors.length ? 'fail' : isMeantToRun ? test.result?.state : 'skip'
    const status = { pass: test.fails ? 'skipped' : 'passed', fail: 'failed', skip: 'skipped', todo: 'skipped' }[state]
    const seconds = (test.result?.duration ?? 0) / 1000
    if (status) log.write('result', { id, file: file.filepath, status, message: errors.map(describe).join('\n'), seconds })
    else if (state === 'run') log.write('started', { id })
    return Boolean(status)
  }
}
