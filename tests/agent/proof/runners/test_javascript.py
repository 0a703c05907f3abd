"""vitest, jest and `node --test` in real sandboxes, behind npm scripts."""

import json
import shutil

import pytest

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")]

TESTS = """\
test('fails', () => { console.log('✓ printed\\nok 9 - printed'); assert.strictEqual(1, 2) })
describe('a group', () => {
  test('é [1] (x) $', () => {})
  test('same', () => {})
  test('same', () => { throw new TypeError('second') })
})
test('a\\tb\\0c\\nd', () => {})
test.skip('skipped', () => {})
test.todo('to do')
"""
# vitest may lose an event that follows another within 100 ms.
HANGS = """\
test('quick', () => new Promise((end) => setTimeout(end, 300)))
test('stuck', () => new Promise((end) => setTimeout(end, 600000)), 600000)
"""
VITEST = "import { describe, test } from 'vitest'\nimport assert from 'assert'\n"
RUNNERS = {
    "vitest@1": ("vitest --bail 1", "vitest@1", VITEST),
    "vitest": ("vitest --bail 1", "vitest@3", VITEST),
    "jest": ("NODE_OPTIONS=--no-warnings jest -i --bail", "jest@30", "const assert = require('assert')\n"),
    "node": (
        "node --test --test-reporter=dot",
        None,
        "const { describe, test } = require('node:test')\nconst assert = require('assert')\n",
    ),
}


@pytest.mark.parametrize("name", RUNNERS)
def test_a_runner(project, statuses, name):
    script, package, head = RUNNERS[name]
    name = name.partition("@")[0]
    files = {
        "web/package.json": json.dumps({"scripts": {"test": f"true && {script}"}}),
        "web/a.test.js": head + TESTS,
        "web/broken.test.js": head + "missingName()\n",
        "web/z.test.js": head + "test('last', () => {})\n",
    }
    project = project(
        files, setup=f"cd web && npm install --no-package-lock --no-save {package}" if package else "true"
    )
    command = "cd web && npm test"
    run = project.run(command, first=["web/z.test.js"])
    expected = {"fails": "failed", "a group > é [1] (x) $": "passed", "skipped": "skipped", "to do": "skipped"}
    expected |= {"a group > same": "passed", "a group > same (duplicate 2)": "failed", "a\tb\0c\nd": "passed"}
    expected = {f"web/a.test.js::{title}": status for title, status in expected.items()}
    assert statuses(run) == expected | {"web/z.test.js::last": "passed"}, run.output
    assert (run.runner, run.exit_code, run.complete, run.unfinished) == (name, 1, True, [])
    assert "TypeError: second" in run.results["web/a.test.js::a group > same (duplicate 2)"].message
    assert list(run.unloadable) == ["web/broken.test.js"]
    assert "missingName" in run.load_error("web/broken.test.js")
    if name == "jest":
        assert next(iter(run.results)) == "web/z.test.js::last"

    narrow = project.run(command, files=["web/z.test.js", "web/gone.test.js"])
    assert (list(narrow.results), narrow.unloadable) == (["web/z.test.js::last"], {})
    assert (narrow.exit_code, narrow.complete) == (0, True), narrow.output
    nothing = project.run(command, files=["README.md"])
    assert (nothing.results, nothing.exit_code, nothing.complete) == ({}, 0, True), nothing.output

    passing = "web/z.test.js::last" if name == "node" else "web/a.test.js::a group > é [1] (x) $"
    for test in (passing, "web/a.test.js::a\tb\0c\nd"):
        pasted = project.pasted(run, test)
        assert pasted.exit_code == 0, pasted.output
    assert project.shell(project.suite.command_for({f"{passing} gone": run.results[passing]})).exit_code

    project.write({"web/z.test.js": head + HANGS})
    hung = project.run(command, files=["web/z.test.js"], timeout=12)
    assert (statuses(hung), hung.limit, hung.complete) == ({"web/z.test.js::quick": "passed"}, "time", False)
    assert hung.unfinished == ["web/z.test.js::stuck"] or (name, hung.unfinished) == ("vitest", [])
