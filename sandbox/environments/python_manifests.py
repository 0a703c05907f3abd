"""What a Python project declares and locks, in one form whichever tool it uses."""

import ast
import configparser
import contextlib
import json
import posixpath
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ctxagent.sandbox.environments.tree import Table, Tree, join, strings, table, tables
from ctxagent.sandbox.environments.versions import specifier

PUBLIC, LOCAL = "the public index", "the repository"
LOCK_FILES = {"uv.lock": "uv", "poetry.lock": "poetry", "pdm.lock": "pdm", "Pipfile.lock": "pipenv"}

_PUBLIC_INDEX = re.compile(r"https?://pypi\.(python\.)?org/")
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_INSTALLED = ("name", "version", "scripts", "gui-scripts", "entry-points", "plugins", "packages")
_COMPILES = re.compile(r"ext_modules|ext-modules|cythonize|cffi_modules|RustExtension|maturin|mesonpy|scikit.build")


@dataclass
class Manifest:
    """One folder's declarations. Each requirement is in pip's notation."""

    folder: str
    name: str | None = None
    is_package: bool = False
    is_compiled: bool = False
    dependencies: list[str] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)
    default_groups: set[str] = field(default_factory=set)
    """The groups that the project's tool installs unasked."""
    test_runner_needs: list[str] = field(default_factory=list)
    """What tox or Hatch would install for the tests."""
    build_requires: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    """The project's own indexes, as options of pip."""
    identity: list[object] = field(default_factory=list)
    """What an editable install records apart from dependencies, such as the version and the entry points."""


class Locked(NamedTuple):
    name: str
    version: str
    source: str
    """PUBLIC, LOCAL, "index" and its address, or a description of any other place."""


def read_manifest(tree: Tree, folder: str) -> Manifest:
    manifest, pyproject = Manifest(folder), tree.toml(join(folder, "pyproject.toml"))
    _read_setuptools(manifest, tree)
    _read_pyproject(manifest, pyproject, tree)
    _read_poetry(manifest, table(pyproject, "tool", "poetry"))
    _read_pipfile(manifest, tree.toml(join(folder, "Pipfile")))
    manifest.test_runner_needs = _test_runner_needs(pyproject, _ini(tree.text(join(folder, "tox.ini"))))
    manifest.is_compiled = bool(_COMPILES.search(tree.text(join(folder, "setup.py")) + str(pyproject)))
    places = table(pyproject, "project"), table(pyproject, "tool", "poetry")
    manifest.identity += [place.get(key) for place in places for key in _INSTALLED]
    manifest.identity += [pyproject.get("build-system"), table(pyproject, "tool", "setuptools")]
    manifest.name = canonicalize_name(manifest.name) if manifest.name else None
    return manifest


def parsed(requirement: str) -> Requirement | None:
    try:
        return Requirement(requirement)
    except InvalidRequirement:
        return None


def name_of(requirement: str) -> str:
    return canonicalize_name((re.match(r"[\w.-]*", requirement.strip()) or [""])[0])


def requirement_lines(tree: Tree, path: str, seen: set[str]) -> Iterator[str]:
    """The lines of a requirements file and of those that it includes, which are added to `seen`.

    Comments and hashes are left out. A constraint starts with "-c ".
    """
    seen.add(path)
    for raw in tree.text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
        include = _INCLUDE.fullmatch(line)
        if include and (included := join(posixpath.dirname(path), include[2])) in tree:
            mark = "-c " if include[1] in ("-c", "--constraint") else ""
            lines = () if included in seen else requirement_lines(tree, included, seen)
            yield from (each if each.startswith("-") else mark + each for each in lines)
        elif line:
            yield line


def read_lock(tree: Tree, path: str) -> list[Locked]:
    if path.endswith("Pipfile.lock"):
        lock = tree.json(path)
        urls = {str(source.get("name")): source.get("url") for source in tables(table(lock, "_meta").get("sources"))}
        entries = [
            {**table(entry), "name": name, "registry": urls.get(str(table(entry).get("index")))}
            for section in lock
            if section != "_meta"
            for name, entry in table(lock, section).items()
        ]
    else:
        entries = tables(tree.toml(path).get("package"))
    return [
        Locked(canonicalize_name(str(entry.get("name"))), str(entry.get("version", "")).lstrip("="), _source(entry))
        for entry in entries
    ]


def _source(entry: Table) -> str:
    source = entry | table(entry, "source")
    if remote := [source[key] for key in ("git", "url", "file") if key in source and source.get("type") != "legacy"]:
        return LOCAL if source.get("type") == "directory" else json.dumps([*remote, source.get("resolved_reference")])
    if source.keys() & {"editable", "virtual", "directory", "path"}:
        return LOCAL
    index = str(source.get("registry") or source.get("url") or "")
    return f"index {index}" if index and not _PUBLIC_INDEX.match(index) else PUBLIC


def _read_pyproject(manifest: Manifest, pyproject: Table, tree: Tree) -> None:
    project, uv, pdm = table(pyproject, "project"), table(pyproject, "tool", "uv"), table(pyproject, "tool", "pdm")
    manifest.name = str(project.get("name") or "") or manifest.name
    manifest.is_package |= bool(project) or "build-system" in pyproject
    manifest.is_package &= uv.get("package") is not False and pdm.get("distribution") is not False
    manifest.dependencies += strings(project.get("dependencies"))
    dynamic = table(pyproject, "tool", "setuptools", "dynamic", "dependencies").get("file")
    for name in strings([dynamic]) + strings(dynamic):
        manifest.dependencies += requirement_lines(tree, join(manifest.folder, name), set())
    manifest.extras |= {name: strings(value) for name, value in table(project, "optional-dependencies").items()}
    groups = table(pyproject, "dependency-groups")
    manifest.groups = {name: list(_expanded(groups, name, set())) for name in groups}
    older = table(pdm, "dev-dependencies") | ({"dev": uv["dev-dependencies"]} if "dev-dependencies" in uv else {})
    for name, packages in older.items():
        manifest.groups.setdefault(name, []).extend(strings(packages))
    takes_all = uv.get("default-groups") == "all" or join(manifest.folder, "pdm.lock") in tree
    manifest.default_groups = set(manifest.groups if takes_all else strings(uv.get("default-groups")))
    manifest.build_requires = strings(table(pyproject, "build-system").get("requires")) or ["setuptools", "wheel"]
    for index in tables(uv.get("index")):
        _add_index(manifest, index.get("url"), is_default=index.get("default") is True)
    _add_index(manifest, uv.get("index-url"), is_default=True)
    for index in tables(pdm.get("source")):
        _add_index(manifest, index.get("url"), is_default=index.get("name") == "pypi")


def _expanded(groups: Table, name: str, seen: set[str]) -> Iterator[str]:
    seen.add(name)
    yield from strings(groups.get(name))
    for entry in tables(groups.get(name)):
        if (included := str(entry.get("include-group"))) not in seen:
            yield from _expanded(groups, included, seen)


def _read_poetry(manifest: Manifest, poetry: Table) -> None:
    if not poetry:
        return
    manifest.name = manifest.name or str(poetry.get("name") or "")
    manifest.is_package = poetry.get("package-mode") is not False
    declared = {name: value for name, value in table(poetry, "dependencies").items() if name != "python"}
    manifest.dependencies += _from_table({n: v for n, v in declared.items() if not table(v).get("optional")})
    for extra, names in table(poetry, "extras").items():
        wanted = set(map(name_of, strings(names)))
        manifest.extras[extra] = _from_table({n: v for n, v in declared.items() if name_of(n) in wanted})
    groups = {"dev": {"dependencies": poetry["dev-dependencies"]}} if "dev-dependencies" in poetry else {}
    for name, group in [*groups.items(), *table(poetry, "group").items()]:
        manifest.groups.setdefault(name, []).extend(_from_table(table(group, "dependencies")))
    optional = {name for name, group in table(poetry, "group").items() if table(group).get("optional")}
    manifest.default_groups = set(manifest.groups) - optional
    for source in tables(poetry.get("source")):
        _add_index(manifest, source.get("url"), is_default=source.get("priority", "primary") in ("primary", "default"))


def _read_pipfile(manifest: Manifest, pipfile: Table) -> None:
    manifest.dependencies += _from_table(table(pipfile, "packages"))
    if packages := _from_table(table(pipfile, "dev-packages")):
        manifest.groups.setdefault("dev", []).extend(packages)
    for number, source in enumerate(tables(pipfile.get("source"))):
        _add_index(manifest, source.get("url"), is_default=number == 0)


def _add_index(manifest: Manifest, url: object, *, is_default: bool) -> None:
    if isinstance(url, str) and not _PUBLIC_INDEX.match(url):
        is_first = is_default and not any(option.startswith("--index-url") for option in manifest.indexes)
        manifest.indexes.append(f"--{'' if is_first else 'extra-'}index-url={url}")


def _from_table(declared: Table) -> list[str]:
    """Write the dependencies of Poetry or a Pipfile as requirements. One on a folder keeps only its name."""
    requirements = []
    for name, value in declared.items():
        for entry in tables(value) or [table(value) or {"version": value}]:
            extras = f"[{','.join(strings(entry['extras']))}]" if entry.get("extras") else ""
            if "git" in entry:
                revision = "".join(f"@{entry[key]}" for key in ("rev", "tag", "branch", "ref") if key in entry)
                version = f" @ git+{str(entry['git']).removeprefix('git+')}{revision} "
            elif url := entry.get("url") or entry.get("file"):
                version = f" @ {url} "
            else:
                version = specifier(str(entry.get("version", "")).split("||")[-1])
            pythons = re.findall(r"([<>=!~]+)([^,]+)", specifier(str(entry.get("python", "")).split("||")[-1]))
            markers = [f"python_version {operator} '{number}'" for operator, number in pythons]
            markers += [f"({entry['markers']})"] if entry.get("markers") else []
            markers += [f"sys_platform == '{entry['platform']}'"] if entry.get("platform") else []
            requirements.append(name + extras + version + (f"; {' and '.join(markers)}" if markers else ""))
    return requirements


def _read_setuptools(manifest: Manifest, tree: Tree) -> None:
    config, script = _ini(tree.text(join(manifest.folder, "setup.cfg"))), tree.text(join(manifest.folder, "setup.py"))
    arguments = _setup_arguments(script)
    manifest.is_package = bool(script)
    manifest.identity += [script, table(config, "metadata").get("version"), table(config, "options.entry_points")]
    manifest.name = str(arguments.get("name") or table(config, "metadata").get("name") or "")
    manifest.dependencies += _lines(
        arguments.get("install_requires") or table(config, "options").get("install_requires")
    )
    # The names of extras can often be read even where their packages are computed.
    extras: Table = dict.fromkeys(re.findall(r"(?m)^\s*['\"](dev|tests?|testing)['\"]\s*:", script))
    extras |= table(config, "options.extras_require") | table(arguments, "extras_require")
    manifest.extras = {name: _lines(value) for name, value in extras.items() if re.fullmatch(r"[\w.-]+", str(name))}
    if packages := _lines(arguments.get("tests_require")):
        manifest.extras.setdefault("tests_require", packages)


def _setup_arguments(script: str) -> Table:
    """The arguments of `setup()` that are literals, or variables that hold one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(script)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    variables = {node.targets[0].id: node.value for node in assignments if isinstance(node.targets[0], ast.Name)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup")]
    arguments = {}
    for keyword in (keyword for call in calls for keyword in call.keywords if keyword.arg):
        value = variables.get(keyword.value.id, keyword.value) if isinstance(keyword.value, ast.Name) else keyword.value
        with contextlib.suppress(ValueError, TypeError):
            arguments[str(keyword.arg)] = ast.literal_eval(value)
    return arguments


def _test_runner_needs(pyproject: Table, tox: Table) -> list[str]:
    hatch = table(pyproject, "tool", "hatch", "envs")
    lines = _lines(table(tox, "testenv").get("deps"))
    lines += strings(table(pyproject, "tool", "tox", "env_run_base").get("deps"))
    for name in ("default", "test", "tests", "hatch-test"):
        lines += strings(table(hatch, name).get("dependencies")) + strings(table(hatch, name).get("extra-dependencies"))
    return [line for line in lines if parsed(line)]  # The others hold for some of tox's environments only.


def _lines(value: Any) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else strings(value)
    return [line for raw in lines if (line := re.sub(r"(^|\s)#.*", "", raw).strip())]


def _ini(text: str) -> Table:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except configparser.Error:
        return {}
    return {name: dict(parser[name]) for name in parser.sections()}
