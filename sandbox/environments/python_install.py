"""The set-up script of a Python project: its lock file through its own tool, and the rest through pip."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property

from ctxagent.sandbox.environments.ecosystem import ENV, WORKSPACE, Request, warn
from ctxagent.sandbox.environments.python_manifests import (
    LOCK_FILES,
    PUBLIC,
    Locked,
    Manifest,
    name_of,
    parsed,
    read_lock,
    read_manifest,
    requirement_lines,
)
from ctxagent.sandbox.environments.python_needs import Needs, choose_needs
from ctxagent.sandbox.environments.tree import Tree, join, strings, table
from ctxagent.sandbox.files import absolute

COMPILED = (
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".rs", ".f90"),
    *("Cargo.toml", "meson.build", "CMakeLists.txt"),
)

_READ = ("pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "tox.ini", "uv.toml", "poetry.toml", "pdm.toml")
_UV_ONLY = {"workspace", "sources", "index", "override-dependencies", "constraint-dependencies"}
# A check may name one of these although the project declares it nowhere, since pre-commit installs it.
_KNOWN_TOOLS = {"ruff", "mypy", "black", "flake8", "isort", "pylint", "pyflakes", "coverage", "bandit", "codespell"}


@dataclass(frozen=True)
class Installation:
    """What is to be installed into one virtual environment."""

    manifests: list[Manifest]
    """The project's own comes first, and then those of the other packages in the tree that it uses."""
    own_packages: dict[str, str]
    """The folder of every package in the tree, by name."""
    needs: Needs
    requirements: list[str]
    """All that is declared and chosen, with the options in requirements files."""
    tool: str
    lock_file: str | None
    lock_place: tuple[Tree, str]
    checks: frozenset[str]
    is_apart: bool
    inputs: tuple[str, ...]

    @cached_property
    def locked(self) -> list[Locked]:
        return read_lock(*self.lock_place)

    @property
    def folder(self) -> str:
        return self.manifests[0].folder

    @property
    def venv(self) -> str:
        return f"{ENV}/venvs/{self.folder}" if self.is_apart else ENV

    @property
    def programs(self) -> list[str]:
        """The package managers to install: the project's, and any that the checks run."""
        return sorted(({self.tool} | self.checks) & set(LOCK_FILES.values()))

    @property
    def description(self) -> str:
        parts = {"groups": self.needs.groups, "extras": self.needs.extras, "files": self.needs.files}
        chosen = "".join(f"; {kind} {', '.join(names)}" for kind, names in parts.items() if names)
        return self.tool + (f" from {self.lock_file}" if self.lock_file else "") + chosen


def plan_installation(
    tree: Tree, folder: str, members: list[str], others: list[str], request: Request, *, is_apart: bool
) -> Installation:
    """`members` are installed in any case, and the `others` of the tree if the project depends on them."""
    everything = {place: read_manifest(tree, place) for place in dict.fromkeys([folder, *members, *others])}
    manifests = [everything[place] for place in (folder, *members)]
    needs = choose_needs(tree, manifests, request)
    read: set[str] = set()
    requirements = [line for name in needs.files for line in requirement_lines(tree, join(folder, name), read)]
    for manifest in manifests:
        requirements += manifest.dependencies + _optional(manifest, needs)
    packages = {m.name: m for m in reversed(everything.values()) if m.name and m.is_package}
    for requirement in requirements:
        if (used := packages.get(name_of(requirement))) and used not in manifests:
            manifests.append(used)
            requirements += used.dependencies

    lock_file = tree.first(folder, *LOCK_FILES)
    lock_place = tree, join(folder, lock_file or "uv.lock")
    tool = LOCK_FILES[lock_file] if lock_file else "pip"
    if _is_member(tree, folder):
        assert tree.enclosing
        tool, lock_place = "uv", (tree.enclosing.tree, "uv.lock")
        lock_file = "the workspace's uv.lock" if "uv.lock" in tree.enclosing.tree else None
    elif not lock_file and table(tree.toml(join(folder, "pyproject.toml")), "tool", "uv").keys() & _UV_ONLY:
        tool = "uv"
    read |= {join(manifest.folder, name) for manifest in manifests for name in (*_READ, *LOCK_FILES)}
    if any(manifest.is_compiled for manifest in manifests):
        read.update(tree.ending(*COMPILED))
    folders = {name: manifest.folder for name, manifest in packages.items()}
    inputs = tuple(sorted(path for path in read if path in tree))
    return Installation(
        manifests, folders, needs, requirements, tool, lock_file, lock_place, request.tools, is_apart, inputs
    )


def install_script(tree: Tree, plan: Installation, *, has_tests: bool) -> str:
    """Write the set-up script. It fails if a declared dependency does not install, and only warns about the rest."""
    lines = _with_pip(plan) if plan.tool == "pip" else _with_own_tool(tree, plan)
    lines += [f"python_tool {program} {program}" for program in plan.programs if program != plan.tool]
    if has_tests:
        lines.append("python -I -c 'import pytest' 2>/dev/null || try_pip pytest")
    lines += [f"[ -e $VIRTUAL_ENV/bin/{tool} ] || try_pip {tool}" for tool in sorted(plan.checks & _KNOWN_TOOLS)]
    # Last, since any test tool may have pulled in a released copy.
    for name, folder in plan.own_packages.items():
        lines.append(shlex.join(["prefer_tree", name, absolute(folder)]))
    return "\n".join([f"use_venv {shlex.quote(plan.venv)}", *lines]) if lines else ""


def _optional(manifest: Manifest, needs: Needs) -> list[str]:
    groups = [package for name in needs.groups for package in manifest.groups.get(name, [])]
    return groups + [package for name in needs.extras for package in manifest.extras.get(name, [])]


def _is_member(tree: Tree, folder: str) -> bool:
    return not folder and tree.enclosing is not None and tree.enclosing.ecosystem == "Python"


def _with_pip(plan: Installation) -> list[str]:
    project, needs = plan.manifests[0], plan.needs

    def outside(requirements: list[str]) -> list[str]:
        return [each for each in dict.fromkeys(requirements) if name_of(each) not in plan.own_packages and parsed(each)]

    lines = [f"export PIP_{_pip_variable(option)}" for option in project.indexes]
    # The tree's own packages come first, so that no index is asked for them.
    for manifest in plan.manifests[1:]:
        if manifest.is_package:
            lines.append(shlex.join(["try_pip", "--no-deps", "-e", absolute(manifest.folder)]))
    if dependencies := outside([package for manifest in plan.manifests for package in manifest.dependencies]):
        lines.append(f"pip install -- {shlex.join(dependencies)} || exit")
    if "requirements.txt" in needs.files:
        lines.append("pip install -r requirements.txt || exit")
    if project.is_package:
        lines.append("try_pip -e .")
    lines += [shlex.join(["try_pip", "-r", name]) for name in needs.files if name != "requirements.txt"]
    optional = [package for manifest in plan.manifests for package in _optional(manifest, needs)]
    optional += project.test_runner_needs
    if packages := outside(optional):
        lines.append(shlex.join(["try_each", *packages]))
    # pip knows what could not be read here: the extras that setup.py computes, and those that others refer to.
    extras = {name for name in needs.extras if project.extras.get(name) == []}
    for requirement in filter(None, map(parsed, optional)):
        extras |= requirement.extras if name_of(requirement.name) == project.name else set()
    if extras and project.is_package:
        lines.append(shlex.join(["try_pip", "-e", f".[{','.join(sorted(extras))}]"]))
    return lines


def _pip_variable(option: str) -> str:
    name, _, url = option.removeprefix("--").partition("=")
    if name == "index-url":
        return f"INDEX_URL={shlex.quote(url)}"
    return f'EXTRA_INDEX_URL="$PIP_EXTRA_INDEX_URL "{shlex.quote(url)}'


@dataclass(frozen=True)
class _Commands:
    packages: list[str]
    """The tool and its plugins."""
    everything: str
    main_only: str
    export: str


def _with_own_tool(tree: Tree, plan: Installation) -> list[str]:
    commands = {"uv": _uv, "poetry": _poetry, "pdm": _pdm, "pipenv": _pipenv}[plan.tool](tree, plan)
    source = plan.lock_file or "pyproject.toml"
    steps = [shlex.join(["python_tool", plan.tool, *commands.packages]), commands.everything]
    if public := sorted({re.sub(r"\W", ".", package.name) for package in plan.locked if package.source == PUBLIC}):
        steps.insert(1, f"from_mirror '{'|'.join(public)}' {commands.export}")
    lines = [
        f"if ! {{ {' && '.join(steps)}; }}; then",
        f"if {commands.main_only}; then",
        warn(f"The test and lint tools of {source} did not install as locked, so pip chose their versions."),
        "else",
        warn(f"{source} was not honoured, because {plan.tool} could not install it. pip chose the versions."),
        "fi",
        *_with_pip(plan),
        "fi",
    ]
    if stale := _not_locked(plan):
        lines.append(warn(f"{source} does not have {', '.join(stale)}, so pip chose that. Lock the project again."))
        lines.append(shlex.join(["try_each", *stale]))
    if plan.tool == "pipenv" and plan.manifests[0].is_package:
        lines.append("try_pip -e .")
    return lines


def _not_locked(plan: Installation) -> list[str]:
    """The declared requirements that the lock file lacks, or has in another version."""
    declared = [each for m in plan.manifests for each in m.dependencies + _optional(m, plan.needs)]
    stale = []
    for requirement in filter(None, map(parsed, dict.fromkeys(declared if plan.locked else []))):
        name = name_of(requirement.name)
        pins = [package for package in plan.locked if package.name == name]
        fits = any(pin.source != PUBLIC or requirement.specifier.contains(pin.version, True) for pin in pins)
        if not (fits or requirement.marker or name in plan.own_packages):
            stale.append(str(requirement))
    return stale


def _options(flag: str, names: list[str]) -> str:
    return "".join(f" {flag}={shlex.quote(name)}" for name in names)


def _uv(tree: Tree, plan: Installation) -> _Commands:
    settings = table(tree.toml(join(plan.folder, "pyproject.toml")), "tool", "uv")
    chosen = " --no-default-groups" + _options("--group", plan.needs.groups) + _options("--extra", plan.needs.extras)
    scope, frozen = "--all-packages", " --frozen" if plan.lock_file else ""
    shared = ""
    if _is_member(tree, plan.folder):
        assert tree.enclosing
        root = read_manifest(tree.enclosing.tree, "")
        scope = f"--directory={WORKSPACE} --package={shlex.quote(plan.manifests[0].name or '')}"
        if groups := choose_needs(tree.enclosing.tree, [root], Request(plan.checks)).groups:
            shared = f" && uv sync --inexact{frozen} --directory={WORKSPACE}{_options('--only-group', groups)}"
    required = str(settings.get("required-version", ""))
    return _Commands(
        ["uv" + (f"=={required}" if required[:1].isdigit() else required)],
        f"uv sync --inexact{frozen} {scope}{chosen}{shared}",
        f"uv sync --inexact{frozen} {scope} --no-default-groups",
        f"uv export{frozen} {scope}{chosen}",
    )


def _poetry(tree: Tree, plan: Installation) -> _Commands:
    usual, groups = plan.manifests[0].default_groups, plan.needs.groups
    chosen = _options("--with", groups) + _options("--without", sorted(usual.difference(groups)))
    chosen += _options("--extras", plan.needs.extras)
    plugins = ["poetry-plugin-export"]
    if "poetry-dynamic-versioning" in table(tree.toml(join(plan.folder, "pyproject.toml")), "tool"):
        plugins.append("poetry-dynamic-versioning")
    is_stale = "poetry check --lock 2>&1 | grep -q 'changed significantly'"
    lock_again = warn("poetry.lock is older than pyproject.toml. Its versions were kept where they still fit.")
    install = f"poetry install{chosen}"
    return _Commands(
        ["poetry", *plugins],
        f"{{ {install} || {{ {is_stale} && {lock_again} && poetry lock && {install}; }}; }}",
        "poetry install" + _options("--without", sorted(usual)),
        f"poetry export{chosen}",
    )


def _pdm(tree: Tree, plan: Installation) -> _Commands:
    in_lock = strings(table(tree.toml(join(plan.folder, "pdm.lock")), "metadata").get("groups"))
    groups = [name for name in plan.needs.groups if name in in_lock]
    extras = [name for name in plan.needs.extras if name in in_lock]
    chosen = ("" if groups else " --prod") + _options("--group", groups + extras)
    # That extra pins what PDM itself needs, whose newest releases can break it.
    return _Commands(["pdm[locked]"], f"pdm sync{chosen}", "pdm sync --prod", f"pdm export{chosen}")


def _pipenv(tree: Tree, plan: Installation) -> _Commands:
    return _Commands(["pipenv"], "pipenv sync --dev", "pipenv sync", "pipenv requirements --dev --hash")
