"""What a patch does to a Python project's dependencies, as a job for `inside/wheels.py`."""

import json
import re
import shlex

from packaging.requirements import Requirement
from packaging.version import VERSION_PATTERN

from ctxagent.sandbox.environments.ecosystem import UntestableError, Update, program_for_inside
from ctxagent.sandbox.environments.python_install import COMPILED, Installation
from ctxagent.sandbox.environments.python_manifests import LOCAL, PUBLIC, name_of, parsed
from ctxagent.sandbox.environments.tree import Tree, is_inside, join, table
from ctxagent.sandbox.files import File, absolute

_INDEX_OPTION = re.compile(r"(-i|-f|--index-url|--extra-index-url|--find-links|--trusted-host)[\s=]+(\S+)|--no-index")
_VERSION = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE)
# A build backend asks for these only once it runs.
_BUILD_HELPERS = ["editables", "wheel"]


def update(before: Installation, after: Installation, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    """Only names and versions are taken from the patch. Every address, and so every index, is the base's."""
    _check_sources(before, after, base, patched)
    own = before.own_packages.keys() | after.own_packages.keys()
    old, new = _requirements(before, own), _requirements(after, own)
    added = [line for line in new if line not in old]
    for line in added:
        if not (requirement := parsed(line.removeprefix("-c "))) or requirement.url:
            raise UntestableError(f"`{line}` is not a package of the index that the base uses")
    old_pins, pins = _pins(before), _pins(after)
    relocked = [name for name in pins if pins[name] != old_pins.get(name)]
    removed = sorted(set(map(name_of, old)) - set(map(name_of, new)) - {"", "-c", "-e"})
    identities = {manifest.folder: manifest.identity for manifest in before.manifests}
    sources = [path for path in changed if path.endswith(COMPILED)]
    rebuilt = [
        manifest
        for manifest in after.manifests
        if manifest.is_package
        and (
            manifest.identity != identities.get(manifest.folder)
            or (manifest.is_compiled and any(is_inside(path, manifest.folder) for path in sources))
        )
    ]
    if not (added or relocked or removed or rebuilt):
        return None
    build = [line for manifest in rebuilt for line in manifest.build_requires + _BUILD_HELPERS]
    job = {
        "own": sorted(own),
        "changed": [line for line in added if not line.startswith("-c ")],
        "constraints": [line[3:] for line in added if line.startswith("-c ")],
        "limits": [str(each) for each in _from_index([line.removeprefix("-c ") for line in new])],
        "was_limited": [each.name for each in _from_index(old) if each.specifier],
        "pins": pins,
        "relocked": relocked,
        "removed": [name for name in removed if re.fullmatch(r"\w[\w-]*", name)],
        "build": [str(each) for each in _from_index(build)],
        "rebuild": {manifest.name or manifest.folder: absolute(manifest.folder) for manifest in rebuilt},
        "is_compiled": any(manifest.is_compiled for manifest in rebuilt),
        "indexes": _index_options(before),
    }
    files = {"/tmp/wheels.py": program_for_inside("wheels.py"), "/tmp/job.json": File(json.dumps(job).encode())}
    enter = f"use_venv {shlex.quote(before.venv)}\n"
    has_pip = "python -I -c 'import pip' 2>/dev/null || python -I -m ensurepip --default-pip || exit\n"
    return Update(
        [path for path in changed if path in before.inputs or path in after.inputs],
        fetch=f"{enter}{has_pip}python -I /tmp/wheels.py fetch /tmp/job.json",
        install=f"{enter}python -I /tmp/wheels.py install /tmp/job.json",
        files=files,
        builds_patch=bool(rebuilt),
        is_only_metadata=not (added or relocked or removed or sources or _changes_code(base, patched, changed)),
    )


def _changes_code(base: Tree, patched: Tree, changed: list[str]) -> bool:
    """Whether a setup.py changed in more than a version. It may compute its dependencies."""
    scripts = [path for path in changed if path.endswith("setup.py")]
    lines = [set(base.text(path).splitlines()) ^ set(patched.text(path).splitlines()) for path in scripts]
    return any(not re.match(r"(?i)\W*version\W", line) for differing in lines for line in differing)


def _check_sources(before: Installation, after: Installation, base: Tree, patched: Tree) -> None:
    if {each for m in after.manifests for each in m.indexes} - {each for m in before.manifests for each in m.indexes}:
        raise UntestableError("the patch names a new index")
    known = {PUBLIC, LOCAL, *(package.source for package in before.locked if package.source.startswith("index "))}
    for package in set(after.locked) - set(before.locked):
        if package.source not in known:
            raise UntestableError(f"{package.name} is locked to a source that the base does not use")
    for manifest in after.manifests:
        old, new = (table(tree.toml(join(manifest.folder, "pyproject.toml")), "tool", "uv") for tree in (base, patched))
        for name, source in table(new, "sources").items():
            is_own = name_of(name) in after.own_packages and table(source).keys() & {"workspace", "path"}
            if source != table(old, "sources").get(name) and not is_own:
                raise UntestableError(f"{name} is given a source that the base does not use")
        for key in ("override-dependencies", "constraint-dependencies"):
            if old.get(key) != new.get(key) and before.locked == after.locked:
                raise UntestableError(f"`{key}` changed, and uv.lock did not")


def _requirements(plan: Installation, own: set[str]) -> list[str]:
    """The declared requirements in one spelling, without the repository's own packages."""
    lines = []
    for line in plan.requirements + (plan.manifests[0].test_runner_needs if plan.tool == "pip" else []):
        if requirement := parsed(line):
            requirement.name = name_of(requirement.name)
        if not requirement or requirement.name not in own:
            lines.append(str(requirement or line))
    return list(dict.fromkeys(lines))


def _from_index(lines: list[str]) -> list[Requirement]:
    return [requirement for requirement in map(parsed, lines) if requirement and not requirement.url]


def _pins(plan: Installation) -> dict[str, list[str]]:
    pins: dict[str, list[str]] = {}
    for name, version, source in sorted(plan.locked):
        if (source == PUBLIC or source.startswith("index ")) and name not in plan.own_packages:
            if not (re.fullmatch(r"\w[\w-]*", name) and _VERSION.fullmatch(version)):
                continue
            pins.setdefault(name, []).append(version)
    return pins


def _index_options(plan: Installation) -> list[str]:
    options = list(plan.manifests[0].indexes)
    for found in filter(None, map(_INDEX_OPTION.fullmatch, plan.requirements)):
        is_folder = found[1] in ("-f", "--find-links") and "://" not in found[2]
        place = absolute(join(plan.folder, found[2])) if is_folder else found[2]
        options += [found[1], place] if found[1] else [found[0]]
    return options
