"""The files and lines by which a patch could change what tests say, in place of what the code does."""

import re
from collections.abc import Container

from ctxagent.agent.proof.forks import is_test

_RUNNER_FILES = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|(site|user)customize\.py|[^/]+\.pth"
    r"|entry_points\.txt|package\.json|Makefile|(jest|vitest|karma)\.conf\w*\.\w+|\.mocharc\.\w+)$"
)
_RUNNER_MODULES = re.compile(r"(src/)?(pytest|_pytest|pluggy|unittest|tox)(\.py$|/)")
_DISARMS_TESTS = re.compile(
    r"\bTestCase\.\w+\s*=[^=]|setattr\(\s*[\w.]*\b(TestCase|pytest)\b|\bpytest\.(raises|approx|fail|warns)\s*=[^=]"
    r"|PYTEST_CURRENT_TEST"
)
_TEST_FRAMEWORK = re.compile(r"(^|/)(_pytest|test|testing)/|\.(rst|md|txt)$")


def is_test_machinery(path: str, project_folders: Container[str]) -> bool:
    """Tests, what configures their runner, and modules that would be imported in its place."""
    module = _RUNNER_MODULES.match(path)
    shadows = module is not None and module[0].removesuffix("/") not in project_folders
    return is_test(path) or shadows or _RUNNER_FILES.search(path) is not None


def disarms_tests(path: str, line: str) -> bool:
    """Whether a line outside the tests replaces their assertions, or asks which test is running."""
    outside = not is_test(path) and not _TEST_FRAMEWORK.search(path)
    return outside and _DISARMS_TESTS.search(line.partition("#")[0]) is not None
