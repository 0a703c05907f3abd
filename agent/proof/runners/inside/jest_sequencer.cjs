// Narrows and orders the files that jest has found.
'use strict'

const { selection } = require('./node_hooks.cjs')

module.exports = class {
  sort(tests) {
    return selection.arrange(tests, (test) => test.path)
  }

  allFailedTests(tests) {
    return tests
  }

  cacheResults() {}
}
