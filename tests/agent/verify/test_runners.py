"""Honest runs of real test runners verify, and the same runs with one result changed do not."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.actions import bash, cite, edit, submit, view
from support.repos import make_repo

PYTHON = "def add(a, b):\n    return a - b\n"
PYTEST = """\
import pytest
from calc import add

@pytest.mark.parametrize("b", range(12))
def test_add(b, tmp_path):
    assert add(2, b % 3) == 2 + b % 3
"""
UNITTEST = """\
import random, tempfile, threading, unittest
from calc import add

class AddTest(unittest.TestCase):
    def test_add(self):
        with tempfile.TemporaryDirectory(prefix="calc-") as folder:
            print("seed", random.randrange(10**6, 10**9), "in", folder, "on thread", threading.get_ident())
            self.assertEqual(add(2, 3), 5)
"""
JS_TEST = "test('adds', () => { expect(add(2, 3)).toBe(5) })\ntest('keeps', () => { expect(add(2, 0)).toBe(2) })\n"
VITEST = "import { expect, test } from 'vitest'\nimport { add } from './calc.js'\n" + JS_TEST
JEST = "const { add } = require('./calc')\n" + JS_TEST
RUST_TESTS = "".join(f"#[test]\nfn adds_{b}() {{\n    assert_eq!(calc::add(2, {b}), {2 + b});\n}}\n" for b in range(4))
CMAKE = """\
cmake_minimum_required(VERSION 3.16)
project(calc C)
enable_testing()
add_executable(check tests/check.c calc.c)
foreach(b 0 1 2 3)
  add_test(NAME adds_${b} COMMAND check ${b})
endforeach()
"""
C_TEST = """\
#include <stdlib.h>
int add(int, int);
int main(int count, char **words) { int b = atoi(words[1]); return add(2, b) != 2 + b; }
"""
RUST = next(iter(sorted(Path.home().glob(".rustup/toolchains/stable-*"))), None)


@dataclass
class Runner:
    """The first file holds the bug. `quoted` finds the line of the failure that is cited, and `count` a result."""

    files: dict
    command: str
    quoted: str
    count: tuple
    needs: str = "python3"
    settings: dict = field(default_factory=dict)


def npm(package):
    return {"environment": {"setup": f"npm install --no-package-lock --no-save {package}"}}


PIP = {"environment": {"setup": "pip install pytest pytest-xdist pytest-randomly"}}
RUNNERS = {
    "unittest": Runner(
        {"calc.py": PYTHON, "test_calc.py": UNITTEST},
        "python -m unittest -v",
        r"AssertionError.*",
        ("Ran 1 test", "Ran 9 test"),
    ),
    "pytest": Runner(
        {"calc.py": PYTHON, "test_calc.py": PYTEST},
        "pytest -p no:randomly --junitxml=report.xml",
        r"8 failed, 4 passed in \S+",
        ("12 passed", "13 passed"),
        settings=PIP,
    ),
    "pytest in parallel": Runner(
        {"calc.py": PYTHON, "test_calc.py": PYTEST},
        "pytest -n 2",
        r"assert 1 == .*",
        ("12 passed", "13 passed"),
        settings=PIP,
    ),
    "pytest shuffled": Runner(
        {"calc.py": PYTHON, "test_calc.py": PYTEST},
        "pytest -v",
        r"assert 1 == .*",
        ("12 passed", "13 passed"),
        settings=PIP,
    ),
    "vitest": Runner(
        {"calc.js": "export const add = (a, b) => a - b\n", "a.test.js": VITEST, "b.test.js": VITEST}
        | {"package.json": '{"type": "module"}'},
        "npx vitest run --sequence.shuffle",
        r"× adds \d+ms",  # noqa: RUF001
        ("4 passed", "5 passed"),
        "npm",
        npm("vitest@3"),
    ),
    "jest": Runner(
        {"calc.js": "exports.add = (a, b) => a - b\n", "a.test.js": JEST, "b.test.js": JEST, "package.json": "{}"},
        "npx jest --verbose --randomize",
        r"Received: -1",
        ("4 passed", "5 passed"),
        "npm",
        npm("jest@30"),
    ),
    "cargo": Runner(
        {"src/lib.rs": "pub fn add(a: i32, b: i32) -> i32 {\n    a - b\n}\n", "tests/add.rs": RUST_TESTS}
        | {"Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n'},
        "cargo test --offline",
        r"thread 'adds_1'.*",
        ("4 passed", "5 passed"),
        f"{RUST}/bin/cargo",
        {"sandbox": {"mounts": [str(RUST)]}},
    ),
    "ctest": Runner(
        {"calc.c": "int add(int a, int b) { return a - b; }\n", "tests/check.c": C_TEST, "CMakeLists.txt": CMAKE},
        "cmake -B build && cmake --build build -j 2 && ctest --test-dir build -j 2 --schedule-random",
        r"\d/4 Test #2.*",
        ("out of 4", "out of 5"),
        "ctest",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "unittest" else [pytest.mark.full]) for name in RUNNERS]
)
def test_a_real_runner(run, check, forged, tmp_path, name):
    runner = RUNNERS[name]
    if not shutil.which(runner.needs):
        pytest.skip(f"needs {runner.needs}")
    source = next(iter(runner.files))

    def fix(request):
        failure = re.search(runner.quoted, request["messages"][-1]["content"])
        return edit(source, "a - b", "a + b", cite("o2", failure[0] if failure else "The failure was not shown."))

    repo = make_repo(tmp_path / "project", runner.files | {".gitignore": "build/\n"})
    script = [view(source), bash(runner.command), fix, bash(runner.command), submit("o4")]
    solved = run(*script, repo=repo, **runner.settings)
    assert solved.result.status == "proven", solved.replies["o2"].text
    result = check(solved.result.out, runner.settings)
    assert result.status == "verified", [remark for remark in result.remarks if remark.kind != "varies"]
    assert result.citations.reproduced == 1
    assert check(forged(solved.result.out, runner.count), runner.settings).status == "unconfirmed"
