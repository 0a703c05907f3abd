"""Python projects, installed by uv, Poetry, PDM, Pipenv or pip."""

import re
import shlex
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ctxagent.sandbox.environments import python_update
from ctxagent.sandbox.environments.ecosystem import Project, Request, Update, in_folder
from ctxagent.sandbox.environments.python_install import COMPILED, Installation, install_script, plan_installation
from ctxagent.sandbox.environments.python_manifests import LOCK_FILES, name_of, read_manifest
from ctxagent.sandbox.environments.python_needs import imported_by_tests, test_files
from ctxagent.sandbox.environments.tree import Tree, is_inside, join, outermost, strings, table
from ctxagent.sandbox.environments.versions import WantedVersion, from_version_files, specifier
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot

NAME = "Python"
VERSION_COMMAND = "python --version"
MANIFEST = "pyproject.toml"
SOURCES = (".py",)
MISSING = r"No module named '?(\w+)(?![\w.])|unrecognized arguments: (--[\w-]+)|Missing required plugins: ([\w-]+)"

INSTALL_INPUTS = [
    *("/pyproject.toml", "/setup.py", "/setup.cfg", "*requirements*.txt", "requirements/", "constraints*.txt"),
    *("*.c", "*.cc", "*.cpp", "*.h", "*.hpp", "*.pyx", "*.pxd", "*.rs", "Cargo.toml", "meson.build", "CMakeLists.txt"),
]
"""What `pip install -e .` may read, for a task that keeps its own set-up command."""

_MANIFESTS = (MANIFEST, "setup.py", "setup.cfg", "requirements.txt", "Pipfile")
_OTHER_MANIFESTS = ("package.json", "Cargo.toml", "go.mod", "pom.xml", "build.gradle", "Gemfile", "composer.json")
_DJANGOS_RUNNER = join("tests", "runtests.py")
# With these, `uv run pytest` and its like use the environment as it is.
_OFFLINE = {
    "uv": {"UV_NO_SYNC": "1", "UV_OFFLINE": "1", "UV_PYTHON_DOWNLOADS": "never"},
    "poetry": {"POETRY_VIRTUALENVS_CREATE": "false"},
    "pdm": {"PDM_CHECK_UPDATE": "false", "PDM_IGNORE_SAVED_PYTHON": "1"},
    "pipenv": {"PIPENV_VERBOSITY": "-1"},
}


@dataclass(frozen=True, kw_only=True)
class PythonProject(Project):
    installation: Installation


def projects(tree: Tree, request: Request) -> list[Project]:
    sources = tree.ending(".py")
    declared = [
        folder
        for folder in tree.project_folders(*_MANIFESTS)
        if (not folder and not tree.first("", *_OTHER_MANIFESTS)) or tree.sources(folder, ".py")
    ]
    # A root that only configures linters does not hide the projects below it.
    if len(declared) > 1 and not declared[0] and not _declares_packages(tree):
        folders = outermost(declared[1:])
    else:
        folders = outermost(declared) or ([""] if sources and not tree.first("", *_OTHER_MANIFESTS) else [])
    found: list[Project] = []
    for folder in folders:
        members = tree.members(folder, workspace_patterns(tree, folder), MANIFEST)
        # Two lock files cannot both hold in one environment.
        is_apart = (
            request.installs and any(tree.first(other, *LOCK_FILES) for other in folders) and folder != folders[0]
        )
        installation = plan_installation(tree, folder, members, declared, request, is_apart=is_apart)
        found.append(_project(tree, installation, members, request, is_plain=not declared))
    return found


def workspace_patterns(tree: Tree, folder: str) -> list[str]:
    workspace = table(tree.toml(join(folder, MANIFEST)), "tool", "uv", "workspace")
    return strings(workspace.get("members")) + [f"!{pattern}" for pattern in strings(workspace.get("exclude"))]


def package_name(tree: Tree, folder: str) -> str | None:
    return read_manifest(tree, folder).name


def affects(path: str) -> bool:
    return path.endswith((*_MANIFESTS, *LOCK_FILES, ".txt", ".in", "tox.ini", "uv.toml", *COMPILED))


def update(before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    assert isinstance(before, PythonProject) and isinstance(after, PythonProject)
    return python_update.update(before.installation, after.installation, base, patched, changed)


def looks_like_python(snapshot: Snapshot | Tree) -> bool:
    """Whether the repository's root is a Python project, or a folder of Python files and nothing else that is known."""
    if any(name in snapshot for name in _MANIFESTS):
        return True
    return not any(name in snapshot for name in _OTHER_MANIFESTS) and any(p.endswith(".py") for p in snapshot.paths)


def versions(tree: Tree, folder: str = "") -> SpecifierSet:
    """The versions of Python that the project can run on."""
    pyproject, setup = tree.toml(join(folder, MANIFEST)), [join(folder, name) for name in ("setup.cfg", "setup.py")]
    in_setup = re.search(r"python_requires\s*=\s*['\"]?([<>=!~][^'\"\n]*)", "\n".join(map(tree.text, setup)))
    in_poetry = str(table(pyproject, "tool", "poetry", "dependencies").get("python", "")).split("||")[-1]
    declared = table(pyproject, "project").get("requires-python") or (in_setup and in_setup[1]) or specifier(in_poetry)
    try:
        return SpecifierSet(str(declared))
    except InvalidSpecifier:
        return SpecifierSet()


def import_roots(tree: Tree) -> list[str]:
    src_layout = "src/__init__.py" not in tree and any(path.endswith(".py") for path in tree.under("src"))
    return [f"{ROOT}/src", ROOT] if src_layout else [ROOT]


def _declares_packages(tree: Tree) -> bool:
    manifest = read_manifest(tree, "")
    is_listed = tree.first("", "requirements.txt", *LOCK_FILES) or workspace_patterns(tree, "")
    return bool(is_listed or manifest.is_package or manifest.dependencies or manifest.groups)


def _project(
    tree: Tree, installation: Installation, members: list[str], request: Request, *, is_plain: bool
) -> Project:
    folder = installation.folder
    runs = _test_runs(tree, installation, members)
    # Plain files that import nothing from outside can lack nothing.
    is_complete = is_plain and imported_by_tests(tree, folder) <= {"pytest"}
    variables = {name: value for tool in installation.programs for name, value in _OFFLINE.get(tool, {}).items()}
    if variables and not installation.is_apart:
        variables |= dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), installation.venv)
    return PythonProject(
        NAME,
        folder,
        "plain files" if is_plain else installation.description,
        install=install_script(tree, installation, has_tests=bool(runs)) if request.installs else "",
        inputs=installation.inputs,
        tests=tuple(test for test, _ in runs),
        collect=() if is_complete else tuple(collect for _, collect in runs),
        version=_wanted_version(tree, folder),
        variables=variables,
        may_be_incidental=is_plain,
        installation=installation,
    )


def _test_runs(tree: Tree, installation: Installation, members: list[str]) -> list[tuple[str, str]]:
    """Each test command, with the one that only collects."""
    folder = installation.folder
    python = shlex.quote(f"{installation.venv}/bin/python") if installation.is_apart else "python"
    tests = test_files(tree, folder)
    settings = "".join(tree.text(join(folder, name)) for name in (MANIFEST, "setup.cfg", "tox.ini"))
    configures_pytest = re.search(r"\[(tool[.:])?pytest", settings) or tree.first(folder, "pytest.ini", "conftest.py")
    if join(folder, _DJANGOS_RUNNER) in tree and not configures_pytest:
        return [(run := in_folder(folder, f"{python} {_DJANGOS_RUNNER}"), f"{run} --help")]
    manage = tree.first(folder, "manage.py", "src/manage.py")
    if manage and not configures_pytest and "pytest-django" not in map(name_of, installation.requirements):
        home = join(folder, manage.removesuffix("manage.py"))
        return [(in_folder(home, f"{python} manage.py test"), in_folder(home, f"{python} manage.py check"))]
    # Members often have test files of the same name, which one run of pytest refuses.
    apart = [] if configures_pytest else [member for member in members if any(is_inside(p, member) for p in tests)]
    commands = [in_folder(member, f"{python} -m pytest") for member in apart]
    if "--doctest-modules" in settings or any(not any(is_inside(path, m) for m in apart) for path in tests):
        ignored = "".join(f" --ignore={shlex.quote(member.removeprefix(f'{folder}/'))}" for member in apart)
        commands.insert(0, in_folder(folder, (f"{python} -m pytest" if folder else "pytest") + ignored))
    return [(command, f"{command} --collect-only -q") for command in commands]


def _wanted_version(tree: Tree, folder: str) -> WantedVersion | None:
    wanted = from_version_files(tree, folder, ("python",), ".python-version")
    if not wanted and tree.enclosing:
        wanted = from_version_files(tree.enclosing.tree, "", ("python",), ".python-version")
    in_pipfile = str(table(tree.toml(join(folder, "Pipfile")), "requires").get("python_version", ""))
    return wanted or (WantedVersion(in_pipfile, "Pipfile") if re.fullmatch(r"3\.\d+", in_pipfile) else None)
