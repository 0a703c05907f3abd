"""Reading how a Python project wants to be installed. Nothing here runs the project's code."""

import re
import shlex
import tomllib
from collections.abc import Iterator
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot

WARNING_MARK = "ctxagent-warning: "
INSTALL_INPUTS = [
    *("/pyproject.toml", "/setup.py", "/setup.cfg", "*requirements*.txt", "requirements/", "constraints*.txt"),
    *("*.c", "*.cc", "*.cpp", "*.h", "*.hpp", "*.pyx", "*.pxd", "*.rs", "Cargo.toml", "meson.build", "CMakeLists.txt"),
]

_PYTHON_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_OTHER_MANIFESTS = ("package.json", "Cargo.toml", "go.mod", "pom.xml", "build.gradle", "Gemfile", "composer.json")
_TEST_GROUPS = ("test", "tests", "testing")
_TEST_REQUIREMENTS = re.compile(r"(requirements[-_/](dev|tests?|testing)|(dev|tests?)[-_]requirements)\.txt")
_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|tests?|conftest)\.py$")


def looks_like_python(snapshot: Snapshot) -> bool:
    if any(name in snapshot for name in _PYTHON_MANIFESTS):
        return True
    return not any(name in snapshot for name in _OTHER_MANIFESTS) and any(p.endswith(".py") for p in snapshot.paths)


def has_tests(snapshot: Snapshot) -> bool:
    return any(map(_TEST_FILE.search, snapshot.paths))


def versions(snapshot: Snapshot) -> SpecifierSet:
    in_setup = re.search(r"python_requires\s*=\s*['\"]?([<>=!~][^'\"\n]*)", _setup_text(snapshot))
    declared = _table(_pyproject(snapshot), "project").get("requires-python") or (in_setup[1] if in_setup else "")
    try:
        return SpecifierSet(str(declared))
    except InvalidSpecifier:
        return SpecifierSet()


def import_roots(snapshot: Snapshot) -> list[str]:
    src_layout = "src/__init__.py" not in snapshot and any(path.endswith(".py") for path in snapshot.under("src"))
    return [f"{ROOT}/src", ROOT] if src_layout else [ROOT]


def install_script(snapshot: Snapshot) -> str:
    """Write the set-up script. It fails if a declared dependency does not install, and only warns about the rest."""
    pyproject = _pyproject(snapshot)
    lines = []
    if dependencies := _strings(_table(pyproject, "project").get("dependencies")):
        lines.append(f"pip install -- {shlex.join(dependencies)} || exit")
    if "requirements.txt" in snapshot:
        lines.append("pip install -r requirements.txt || exit")
    for arguments in _optional_installs(snapshot, pyproject):
        command = f"pip install {shlex.join(arguments)}"
        warning = f"{WARNING_MARK}`{command}` failed. If the tests need it, pass your own command with --setup."
        lines.append(f"{command} || echo {shlex.quote(warning)}")
    if has_tests(snapshot):
        lines.append("python -I -c 'import pytest' 2>/dev/null || pip install pytest")
    return "\n".join(lines)


def _optional_installs(snapshot: Snapshot, pyproject: dict[str, Any]) -> Iterator[list[str]]:
    for path in filter(_TEST_REQUIREMENTS.fullmatch, snapshot.paths):
        yield ["-r", path]
    groups = _table(pyproject, "dependency-groups")
    if packages := [package for name in _for_testing(list(groups)) for package in _strings(groups[name])]:
        yield ["--", *packages]
    # Last, so that no released copy of the project, pulled in by a test tool, replaces it.
    if "setup.py" in snapshot or "project" in pyproject or "build-system" in pyproject:
        extras = list(_table(_table(pyproject, "project"), "optional-dependencies"))
        extras += re.findall(r"(?m)^\s*['\"]?(\w+)['\"]?\s*(?::\s*\[|=\s*$)", _setup_text(snapshot))
        yield ["-e", "."]
        if chosen := _for_testing(extras):
            yield ["-e", f".[{','.join(chosen)}]"]


def _for_testing(names: list[str]) -> list[str]:
    testing = [name for name in _TEST_GROUPS if name in names]
    return ["dev"] if not testing and "dev" in names else testing


def _pyproject(snapshot: Snapshot) -> dict[str, Any]:
    try:
        return tomllib.loads(snapshot.text("pyproject.toml"))
    except tomllib.TOMLDecodeError:  # It may be the very bug that the issue is about.
        return {}


def _setup_text(snapshot: Snapshot) -> str:
    return snapshot.text("setup.cfg") + "\n" + snapshot.text("setup.py")


def _table(table: dict[str, Any], name: str) -> dict[str, Any]:
    value = table.get(name)
    return value if isinstance(value, dict) else {}


def _strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
