"""Deciding what a repository's environment is, and which of its files that depends on."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources

from packaging.specifiers import SpecifierSet
from pathspec import GitIgnoreSpec

from ctxagent.common.digests import digest_of_value
from ctxagent.sandbox.environments import cargo, cmake, go, node
from ctxagent.sandbox.environments import python as python_project
from ctxagent.sandbox.environments.ecosystem import ENV, WORKSPACE, Ecosystem, Project, Request, warn
from ctxagent.sandbox.environments.enclosing import find_enclosing
from ctxagent.sandbox.environments.tree import Enclosing, Tree, is_inside, table
from ctxagent.sandbox.environments.versions import WantedVersion
from ctxagent.sandbox.files import ROOT, SYMLINK, File, absolute
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import ChecksConfig, EnvironmentConfig
from ctxagent.store.repo_config import reaches_for_a_credential

ECOSYSTEMS: dict[str, Ecosystem] = {each.NAME: each for each in (python_project, node, cargo, go, cmake)}
SHELL_FUNCTIONS = resources.files(__package__).joinpath("setup.sh").read_text()
MOST_PROJECTS = 8

_USES_PYTHON = re.compile(r"\b(pip3?|python3?|pytest|uv|poetry|pdm|tox)\b")
_INSTALLER_FILE = re.compile(r"\.(toml|txt|in|npmrc|yarnrc)$|Pipfile|(\.yarnrc|pnpm-workspace)\.ya?ml$")
_QUIET_TERMINAL = {"PAGER": "cat", "GIT_PAGER": "cat", "TERM": "dumb", "NO_COLOR": "1", "LANG": "${LANG:-C.UTF-8}"}
# A string is matched first, so that what looks like a comment inside one is kept.
_COMMENT_OR_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[}\]])', re.DOTALL)


@dataclass(frozen=True)
class EnvironmentRecipe:
    config: EnvironmentConfig
    script: str
    python: SpecifierSet | None
    """The versions that will do, if a virtual environment is to be made at /env before the script runs."""
    inputs: str
    """A digest of the files that the script's result depends on."""
    variables: dict[str, str]
    refusal: str | None = None
    """If given, only a cached result of the script will do. Without one, this is the error."""
    tests: tuple[str, ...] = ()
    """The commands that run the project's tests, by the conventions of its ecosystems. Each starts at /testbed."""
    projects: tuple[Project, ...] = ()
    """What was found in the repository. The main one comes first."""
    left_out: tuple[Project, ...] = ()
    """What was found too, and is neither installed nor tested."""
    request: Request = field(default_factory=Request)
    enclosing: Enclosing | None = None
    dev_image: str | None = None
    """The image of the repository's dev container, for Docker to start from."""
    follows_patches: bool = True
    """Whether a patch's change of dependencies may be installed. A task's environment stays as it is."""

    @property
    def versions(self) -> dict[str, WantedVersion]:
        """The toolchain that each ecosystem asks for. `--python` overrides one, and a user's own set-up all."""
        asked = {project.ecosystem: project.version for project in reversed(self.projects) if project.version}
        if self.config.python:
            asked.pop(python_project.NAME, None)
        return asked if self.request.installs else {}

    @property
    def links(self) -> dict[str, str]:
        return {name: target for project in self.projects for name, target in project.links.items()}

    @property
    def files(self) -> Mapping[str, File]:
        """What the script needs from outside the repository, by absolute path."""
        if not self.enclosing:
            return {}
        tree = self.enclosing.tree
        files = {f"{WORKSPACE}/{path}": file for path in tree.paths if (file := tree.read(path))}
        return files | {f"{WORKSPACE}/{self.enclosing.member}": File(ROOT.encode(), SYMLINK)}

    def test_commands(self, checks: ChecksConfig) -> list[str]:
        """The commands that `checks` names, or else the detected ones."""
        return [command for command in (self.tests if checks.test is None else _named_tests(checks)) if command.strip()]

    def left_out_with(self, paths: Collection[str]) -> list[Project]:
        """The projects that are left out and own one of these files. A folder may hold several projects."""

        def owns(project: Project, path: str) -> bool:
            is_source = path.endswith(ECOSYSTEMS[project.ecosystem].SOURCES) and is_inside(path, project.folder)
            return is_source or path in project.inputs

        return [project for project in self.left_out if any(owns(project, path) for path in paths)]

    def setup_script(self, interpreter: str) -> str:
        script = SHELL_FUNCTIONS + self.script if self.request.installs and self.script else self.script
        if self.python is None:
            return script
        options = "" if self.script else "--without-pip"
        return f"{interpreter} -m venv {options} {ENV} || exit\nexport VIRTUAL_ENV={ENV}\n{script}"

    def cache_key(self, *base: str) -> str:
        return digest_of_value((self.setup_script(""), self.inputs, base), 24)


def choose_recipe(
    snapshot: Snapshot, config: EnvironmentConfig, checks: ChecksConfig | None = None
) -> EnvironmentRecipe:
    """Detect the projects. Unless `config` gives a set-up or an image, install them with the tools of the `checks`."""
    commands = [*_named_tests(checks), *checks.required] if checks else []
    installs = config.setup is None and config.image is None
    request = Request(frozenset(re.findall(r"[A-Za-z][\w-]*", " ".join(commands))), installs)
    enclosing = find_enclosing(snapshot, list(ECOSYSTEMS.values())) if installs else None
    tree = Tree(snapshot.paths, snapshot.read, enclosing)
    projects, left_out = find_projects(tree, request)

    script = _install_script(projects) if installs else config.setup or ""
    script = "" if script.strip() == "true" else script  # Else each edit of the project would set up nothing anew.
    python_folders = [project.folder for project in projects if project.ecosystem == python_project.NAME]
    is_python = "" in python_folders if installs else python_project.looks_like_python(tree)
    python = None
    if config.python and config.image is None:
        python = SpecifierSet(f"=={config.python}.*")
    elif installs and python_folders:
        python = python_project.versions(tree, python_folders[0])
    elif not installs and config.image is None and (is_python or _USES_PYTHON.search(script)):
        python = python_project.versions(tree)

    if config.setup_inputs is not None:
        inputs = _digest(tree, map(str, GitIgnoreSpec.from_lines(config.setup_inputs).match_files(snapshot.paths)))
    elif installs or not script:
        inputs = _digest(tree, sorted({path for project in projects for path in project.inputs}) if script else [])
    else:  # A command of the user's may read any file and ask git for the version, unless they say which files.
        inputs = snapshot.digest + (snapshot.git.history.commit if snapshot.git.history else "")
    return EnvironmentRecipe(
        config.distrusted() if installs and script and _reaches_for_credentials(tree, projects) else config,
        script,
        python,
        inputs + (_digest(enclosing.tree, enclosing.tree.paths) if enclosing else ""),
        _variables(tree, projects, request, is_python=is_python),
        tests=tuple(command for project in projects for command in project.tests),
        projects=tuple(projects),
        left_out=tuple(left_out),
        request=request,
        enclosing=enclosing,
        dev_image=_dev_container_image(tree) if installs and not config.python else None,
    )


def find_projects(tree: Tree, request: Request) -> tuple[list[Project], list[Project]]:
    """The projects to install and test, from the one with the most source files down, and those that are left out."""
    found = [project for ecosystem in ECOSYSTEMS.values() for project in ecosystem.projects(tree, request)]
    if len(found) < 2:
        return found, []

    def size(project: Project) -> int:
        return len(tree.sources(project.folder, *ECOSYSTEMS[project.ecosystem].SOURCES))

    def is_incidental(project: Project) -> bool:
        stands_alone = project.tests and project.folder not in ("", found[0].folder)
        return project.may_be_incidental and not stands_alone and 10 * size(project) < size(found[0])

    found.sort(key=size, reverse=True)
    kept = [project for project in found if not is_incidental(project)]
    return kept[:MOST_PROJECTS], [project for project in found if project not in kept[:MOST_PROJECTS]]


def _named_tests(checks: ChecksConfig) -> list[str]:
    return [checks.test] if isinstance(checks.test, str) else checks.test or []


def _install_script(projects: list[Project]) -> str:
    """Only the main project must install. The issue may have nothing to do with the others."""
    parts = []
    for project in filter(lambda project: project.install, projects):
        failure = warn(f"The project {project.title} did not install. Pass --setup if the tests need it.")
        enter = f"cd {shlex.quote(absolute(project.folder))} || exit\n" if project.folder else ""
        parts.append(f"(\n{enter}{project.install}\n) || {'exit' if project is projects[0] else failure}")
    return "\n".join(parts)


def _reaches_for_credentials(tree: Tree, projects: list[Project]) -> bool:
    """Look at the installers' files below and above the root too. The root's were read with the settings."""
    places = [(tree, path) for project in projects for path in project.inputs]
    places += [(tree.enclosing.tree, path) for path in tree.enclosing.tree.paths] if tree.enclosing else []
    return any(reaches_for_a_credential(t.text(path).encode()) for t, path in places if _INSTALLER_FILE.search(path))


def _variables(tree: Tree, projects: list[Project], request: Request, *, is_python: bool) -> dict[str, str]:
    programs = f"{ENV}/bin:$PATH:{ROOT}/node_modules/.bin" + (":/node_modules/.bin" if tree.enclosing else "")
    variables = _QUIET_TERMINAL | {"PATH": programs, "PYTHONUNBUFFERED": "1"}
    # Python trusts bytecode whose source has the same size and second, as a fix and a `git stash` of it can.
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    if is_python:
        variables["PYTHONPATH"] = ":".join(python_project.import_roots(tree)) + "${PYTHONPATH:+:$PYTHONPATH}"
    for project in projects:
        variables |= {**project.test_variables, **(project.variables if request.installs else {})}
    return variables


def _dev_container_image(tree: Tree) -> str | None:
    text = tree.text(".devcontainer/devcontainer.json") or tree.text(".devcontainer.json")
    for _ in range(2):  # A comment may stand between the last comma and its bracket.
        text = _COMMENT_OR_LAST_COMMA.sub(r"\1", text)
    try:
        image = table(json.loads(text)).get("image")
    except ValueError:
        return None
    return image if isinstance(image, str) and re.fullmatch(r"\w[\w./:@-]*", image) else None


def _digest(tree: Tree, paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        if file := tree.read(path):
            digest.update(os.fsencode(path) + b"\0" + hashlib.sha256(file.data).digest())
    return digest.hexdigest()
