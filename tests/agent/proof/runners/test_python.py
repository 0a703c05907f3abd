"""pytest, unittest and Django, and commands that are none of them, in real sandboxes."""

import sys

import pytest

from ctxagent.common.errors import InputError

PYTHON = "{}.{}".format(*sys.version_info)
PYTEST = """\
import subprocess, sys, unittest, pytest

def test_fails():
    print("tests/test_a.py::test_printed PASSED")
    assert 1 == 2

@pytest.mark.parametrize("text", ["a b", "é[1]", "x::y", "same", "same", repr(object())])
def test_ids(text): pass

@pytest.mark.xfail
def test_expected(): assert False

@pytest.mark.slow
def test_deselected(): pass

@pytest.fixture
def leaky():
    yield
    raise OSError("in teardown")

def test_teardown(leaky): pass

def test_nested(tmp_path):
    (tmp_path / "test_inner.py").write_text("def test_inner(): assert False")
    assert subprocess.call([sys.executable, "-m", "pytest", str(tmp_path)]) == 1

class Case(unittest.TestCase):
    def test_method(self): pass
"""
PYTEST_FILES = {
    "pytest.ini": "[pytest]\naddopts = -x -m 'not slow' --doctest-modules\nmarkers = slow\n",
    "calc.py": 'def one():\n    """\n    >>> one()\n    1\n    """\n    return 1\n',
    "tests/test_a.py": PYTEST,
    "tests/test_broken.py": "import missing_module\n",
    "tests/test_z.py": "def test_last(): pass\n",
}
UNITTEST = """\
import unittest

class A(unittest.TestCase):
    def test_a_fails(self):
        print("test_printed (test_a.A) ... ok")
        self.assertEqual(1, 2)
    def test_subtests(self):
        for n in range(3):
            with self.subTest(n=n, unpicklable=lambda: 0):
                self.assertNotEqual(n, 1)
    def test_nested(self):
        unittest.TextTestRunner().run(unittest.FunctionTestCase(lambda: 1 / 0))
    @unittest.skip("why")
    def test_skipped(self): pass
    @unittest.expectedFailure
    def test_expected(self): self.fail()

class B(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise KeyError("no fixture")
    def test_é(self): pass
"""
PASSING = "import unittest\nclass Z(unittest.TestCase):\n    def test_last(self): pass\n"
UNITTEST_FILES = {"tests/test_a.py": UNITTEST, "tests/test_broken.py": "def (\n", "tests/test_z.py": PASSING}
UNITTEST_STATUSES = {
    "test_a.A.test_a_fails": "failed",
    "test_a.A.test_subtests": "failed",
    "test_a.A.test_nested": "passed",
    "test_a.A.test_skipped": "skipped",
    "test_a.A.test_expected": "skipped",
    "test_a.B.test_é": "failed",
    "test_z.Z.test_last": "passed",
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "packages", "python"),
    [
        ("PYTHONPATH=. python -m pytest -q", "pytest pytest-xdist", None),
        ("pytest -n 2", "pytest pytest-xdist", None),
        ("pytest", "pip==21.3.1 && pip install pytest==4.6.11", "3.6"),
    ],
)
def test_pytest(project, statuses, command, packages, python):
    try:
        project = project(PYTEST_FILES, setup=f"unset PIP_NO_CACHE_DIR; pip install {packages}", python=python)
    except InputError as error:
        pytest.skip(str(error))
    run = project.run(command)
    ids = ["a b", r"\xe9[1]", "x::y", "same0", "same1", "<object object at 0x…>"]
    expected = {f"test_ids[{text}]": "passed" for text in ids} | {"test_fails": "failed", "test_teardown": "failed"}
    expected |= {"test_expected": "skipped", "test_nested": "passed", "Case::test_method": "passed"}
    expected = {f"tests/test_a.py::{name}": status for name, status in expected.items()}
    if "-n 2" in command:  # Workers must agree on the ids, which an address prevents.
        project.write({"tests/test_a.py": PYTEST.replace("repr(object())", "'<object object at 0x7f0000000000>'")})
        run = project.run(command)
    assert statuses(run) == expected | {"calc.py::calc.one": "passed", "tests/test_z.py::test_last": "passed"}, (
        run.output
    )
    assert (run.runner, run.exit_code, run.complete, run.collected) == ("pytest", 1, True, 13)
    assert "AssertionError: assert 1 == 2" in run.results["tests/test_a.py::test_fails"].message
    assert "missing_module" in run.load_error("tests/test_broken.py")
    assert run.load_error("tests/test_a.py") is None

    narrow = project.run(command, files=["tests/test_z.py", "calc.py", "gone.py"], first=["tests/test_z.py"])
    assert sorted(narrow.results) == ["calc.py::calc.one", "tests/test_z.py::test_last"]
    assert (narrow.exit_code, narrow.unloadable) == (0, {})
    if "-n 2" not in command:
        assert next(iter(narrow.results)) == "tests/test_z.py::test_last"
        one = "tests/test_a.py::test_ids[a b]"
        wanted = dict.fromkeys([one, "tests/test_a.py::test_deselected", "tests/test_a.py::gone"], run.results[one])
        assert list(project.run(command, tests=wanted).results) == [one]
        assert "1 passed" in project.pasted(run, one).output
        assert project.shell(project.suite.command_for({"tests/test_z.py::gone": run.results[one]})).exit_code
        nothing = project.run(command, files=["README.md"])
        assert (nothing.exit_code, nothing.complete, nothing.results) == (0, True, {})
        project.write({"conftest.py": "raise ValueError('bad conftest')"})
        assert "bad conftest" in project.run(command).load_error("tests/test_z.py")


@pytest.mark.parametrize("python", [PYTHON, pytest.param("3.6", marks=pytest.mark.full)])
def test_unittest(project, statuses, python):
    try:
        project = project(UNITTEST_FILES, python=python)
    except InputError as error:
        pytest.skip(str(error))
    run = project.run("python -m unittest discover -f -s tests")
    assert statuses(run) == UNITTEST_STATUSES, run.output
    assert (run.runner, run.exit_code, run.complete, run.collected) == ("unittest", 1, True, 7)
    assert run.results["test_a.A.test_a_fails"].message.endswith("AssertionError: 1 != 2")
    assert run.results["test_a.B.test_é"].file == "tests/test_a.py"
    assert "SyntaxError" in run.unloadable["tests/test_broken.py"]
    assert project.changes() == []
    assert "Ran 1 test" in project.pasted(run, "test_z.Z.test_last").output
    assert project.pasted(run, "test_z.Z.test_last").exit_code == 0
    assert project.pasted(run, "test_z.Z.test_last", "test_a.A.test_subtests").exit_code == 1


def test_narrowing_and_order(project):
    project = project(UNITTEST_FILES, python=PYTHON)
    command = "PYTHONPATH=/nowhere python -m unittest discover tests"
    run = project.run(command, first=["tests/test_z.py"])
    assert next(iter(run.results)) == "test_z.Z.test_last"
    narrow = project.run(command, files=["tests/test_z.py", "tests/test_gone.py"])
    assert (list(narrow.results), narrow.unloadable, narrow.exit_code) == (["test_z.Z.test_last"], {}, 0)
    wanted = dict.fromkeys(["test_a.A.test_nested", "test_a.A.gone"], run.results["test_a.A.test_nested"])
    assert list(project.run(command, tests=wanted).results) == ["test_a.A.test_nested"]
    nothing = project.run(command, files=["tests/test_gone.py"])
    assert (nothing.results, nothing.complete, nothing.exit_code) == ({}, True, 0)


def test_a_failure_does_not_stop_a_wrapper(project, statuses):
    script = "set -e\ncd tests\nexport PYTHONPATH=.\npython -m unittest test_broken test_a\npython test_z.py\n"
    project = project(
        UNITTEST_FILES | {"run.sh": script, "tests/test_z.py": PASSING + "unittest.main()"}, python=PYTHON
    )
    run = project.run("sh run.sh")
    assert (statuses(run), run.exit_code, list(run.unloadable)) == (UNITTEST_STATUSES, 1, ["tests/test_broken.py"])
    assert project.pasted(run, "test_a.A.test_nested").exit_code == 0
    assert project.pasted(run, "test_a.A.test_a_fails").exit_code == 1


@pytest.mark.parametrize(("ending", "limit"), [("time.sleep(60)", "time"), ("os._exit(0)", None)])
def test_finished_tests_survive_a_hang_or_a_crash(project, statuses, ending, limit):
    text = f"import os, time\n{PASSING}    def test_stuck(self): {ending}\n    def test_unreached(self): pass\n"
    run = project({"test_z.py": text}, python=PYTHON).run("python -m unittest", timeout=2.5)
    assert statuses(run) == {"test_z.Z.test_last": "passed"}
    assert (run.unfinished, run.complete, run.collected, run.limit) == (["test_z.Z.test_stuck"], False, 3, limit)


def test_any_other_command_counts_by_its_exit_code(project):
    project = project({"check.sh": "echo 'test_a ... ok'; exit 3\n"})
    run = project.run("sh check.sh", files=["check.sh"])
    assert (run.runner, run.exit_code, run.results, run.unloadable) == (None, 3, {}, {})
    assert (run.output, run.complete) == ("test_a ... ok", True)
    assert project.suite.command_for({}) == "sh check.sh"


@pytest.mark.full
@pytest.mark.parametrize("options", ["--failfast", "--parallel 2"])
def test_django(project, statuses, options):
    manage = "import os, sys\nos.environ['DJANGO_SETTINGS_MODULE'] = 'settings'\nif __name__ == '__main__':\n"
    manage += "    from django.core.management import execute_from_command_line as run\n    run(sys.argv)\n"
    files = {"tests/__init__.py": "", "manage.py": manage, "settings.py": "SECRET_KEY = 'x'\n"}
    project = project(UNITTEST_FILES | files, setup="pip install django")
    run = project.run(f"python manage.py test tests {options}")
    assert statuses(run) == {f"tests.{test}": status for test, status in UNITTEST_STATUSES.items()}, run.output
    assert (run.runner, run.exit_code, run.complete) == ("django", 1, True)
    assert list(run.unloadable) == ["tests/test_broken.py"]
    assert "Ran 1 test" in project.pasted(run, "tests.test_z.Z.test_last").output
    narrow = project.run(project.suite.command, files=["tests/test_z.py"])
    assert (list(narrow.results), narrow.exit_code) == (["tests.test_z.Z.test_last"], 0)
