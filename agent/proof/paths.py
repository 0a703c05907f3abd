"""What a path, or a line at that path, suggests about tests. These are hints, which experiments may overrule."""

import posixpath
import re
from collections.abc import Container

_TEST = re.compile(
    r"(^|/)(tests|__tests__|__snapshots__|testdata)/|(^|(^|/)src/)(test|testing)/|^spec/.*(?<!\.py)$"
    r"|(^|/)(test_[^/]*|tests?\.[cm]?[jt]s|tests\.py|conftest\.py)$|^test\.\w+$|[._-](test|spec(?!\.py))\.\w+$|Tests?\.\w+$"
)
_RUNNER_FILES = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|(site|user)customize\.py|[^/]+\.pth"
    r"|entry_points\.txt|package\.json|Makefile|(jest|vitest|karma)\.conf\w*\.\w+|\.mocharc\.\w+)$"
)
_ONLY_SETTINGS = re.compile(
    r"(^|/)(ctxagent\.toml|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|conftest\.py|(site|user)customize\.py"
    r"|[^/]+\.pth|\.coveragerc|\.?(ruff|mypy|clippy|rustfmt)\.(toml|ini)|\.flake8|\.?pylintrc|pyrightconfig\.json"
    r"|(jest|vitest|karma|ava|playwright|eslint|prettier)\.(conf|setup|workspace)[\w.]*|setupTests\.\w+|biome\.jsonc?"
    r"|\.(mocharc|nycrc|c8rc|eslintrc|prettierrc|golangci|pre-commit-config)[\w.]*|\.(eslint|prettier)ignore"
    r"|CTest\w*\.cmake|nextest\.toml)$"
)
_RUNNER_MODULES = re.compile(r"(src/)?(pytest|_pytest|pluggy|unittest|tox)(\.py$|/)")
_DISARMS_TESTS = re.compile(
    r"\bTestCase\.\w+\s*=[^=]|setattr\(\s*[\w.]*\b(TestCase|pytest)\b|\bpytest\.(raises|approx|fail|warns)\s*=[^=]"
    r"|PYTEST_CURRENT_TEST"
)
_TEST_FRAMEWORK = re.compile(r"(^|/)(_pytest|test|testing)/|\.(rst|md|txt)$")
_CODE_SUFFIXES = frozenset(
    {".py", ".pyi", ".pyx", ".rb", ".sh", ".bash", ".pl", ".r", ".php", ".lua", ".swift", ".scala", ".ex", ".exs"}
    | {".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx", ".vue", ".svelte", ".go", ".rs", ".java", ".kt"}
    | {".cs", ".c", ".h", ".cc", ".cpp", ".cxx", ".hpp"}
)


def is_test(path: str) -> bool:
    # A package's own `test` folder, such as django/test, is code under test.
    return _TEST.search(path) is not None or ("/test/" in path and not path.endswith(".py"))


def is_code(path: str) -> bool:
    return suffix(path) in _CODE_SUFFIXES


def suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def is_test_machinery(path: str, project_folders: Container[str]) -> bool:
    """Whether a file is a test, may configure their runner, or would be imported in its place."""
    return is_test(path) or _shadows_runner(path, project_folders) or _RUNNER_FILES.search(path) is not None


def is_settings(path: str, project_folders: Container[str]) -> bool:
    """Whether all of a file is there to steer a test runner or a linter."""
    return _ONLY_SETTINGS.search(path) is not None or _shadows_runner(path, project_folders)


def disarms_tests(path: str, line: str) -> bool:
    """Whether a line outside the tests replaces their assertions, or asks which test is running."""
    outside = not is_test(path) and not _TEST_FRAMEWORK.search(path)
    return outside and _DISARMS_TESTS.search(line.partition("#")[0]) is not None


def _shadows_runner(path: str, project_folders: Container[str]) -> bool:
    module = _RUNNER_MODULES.match(path)
    return module is not None and module[0].removesuffix("/") not in project_folders
