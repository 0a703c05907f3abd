"""Checking, before the model is asked, that an environment can load the project's tests."""

import difflib
import posixpath
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from ctxagent.common.digests import digest_of_value
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.leases import evict
from ctxagent.common.text import printable, shortened, some_of
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.environments.ecosystem import Project
from ctxagent.sandbox.environments.recipe import ECOSYSTEMS, EnvironmentRecipe
from ctxagent.sandbox.environments.tree import Tree
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import CommandResult, Workspace
from ctxagent.store.config import ChecksConfig

COLLECTION_SECONDS = 90
RESULTS_KEPT = 256
MOST_FILES_READ = 1000

_NOT_FOUND = re.compile(r"(?m)^(?:/\S*/)?(?:ba)?sh: (?:line )?(?:\d+: )?([\w./-]+): (?:command )?not found")
_SOME_WERE_LOADED = re.compile(r"\b[1-9]\d* (tests? collected|skipped)|^found \S+$", re.MULTILINE)
_PLAIN_PYTEST = re.compile(r"(\w+=\S+ )*((uv|poetry|pdm|pipenv) run |python3? -m )?pytest\b[^;&|<>]*")
_OTHER_KINDS = {
    "pom.xml": "mvn dependency:go-offline",
    "build.gradle": "gradle assemble testClasses",
    "build.gradle.kts": "gradle assemble testClasses",
    "Gemfile": "bundle install",
    "composer.json": "composer install",
    "mix.exs": "mix deps.get",
    "pubspec.yaml": "dart pub get",
    "Package.swift": "swift package resolve",
    "deno.json": "deno install",
}
_CURE = "Declare it in the project's manifest, or give the environment with --setup CMD or --image NAME."


class Finding(BaseModel):
    """The outcome of one command. `problem` is None if all is well."""

    command: str
    problem: str | None = None
    collected: int | None = None
    missing: list[str] = []
    """What the environment lacks, if that is why no test can be loaded."""
    may_be_the_trees: bool = False
    """Whether a change of the code alone could end the problem."""

    def blames_environment(self, issue: str) -> bool:
        """An issue that names what is missing may well be about that."""
        return any(not re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", issue) for name in self.missing)


class _Stored(BaseModel):
    tree: str
    findings: list[Finding]


class _Probe(NamedTuple):
    command: str
    project: Project | None
    is_for_tests: bool = True


async def check_collection(
    environment: Environment, checks: ChecksConfig, progress: Progress, *, afresh: bool = False
) -> list[Finding]:
    """Load the tests without running them. The result is cached, unless the code is at fault and has changed."""
    recipe, snapshot = environment.recipe, environment.snapshot
    probes = _probes(recipe, checks)
    if not probes:
        return []
    # Without a script of its own, one environment serves many repositories.
    is_shared = not recipe.script or not any(project.inputs for project in recipe.projects)
    manifests = [snapshot.blobs.get(path) for project in recipe.projects for path in project.inputs]
    key = environment.key, [probe.command for probe in probes], manifests, str(snapshot.source) if is_shared else ""
    cache = state_dir("cache", "collections")
    place = cache / digest_of_value(key, 24) / "findings.json"
    if not afresh and place.exists():
        stored = _Stored.model_validate_json(place.read_bytes())
        if stored.tree == snapshot.digest or not any(finding.may_be_the_trees for finding in stored.findings):
            return stored.findings
    progress("Collecting the tests")
    async with await Workspace.start(environment) as workspace:
        results = [
            await workspace.probe(probe.command, timeout=COLLECTION_SECONDS, max_output=60_000) for probe in probes
        ]
    findings = [_finding(probe, result, recipe, snapshot) for probe, result in zip(probes, results, strict=True)]
    place.parent.mkdir(exist_ok=True)
    write_atomically(place, _Stored(tree=snapshot.digest, findings=findings).model_dump_json().encode())
    evict(cache, RESULTS_KEPT)
    return findings


def unknown_kind(recipe: EnvironmentRecipe, snapshot: Snapshot, checks: ChecksConfig) -> str | None:
    """A warning, if nothing was installed for a project that ctxagent does not know, and the user gave nothing."""
    other = next((name for name in _OTHER_KINDS if name in snapshot), None)
    if not recipe.request.installs or (not other and (recipe.projects or checks.test is not None)):
        return None
    if other:
        return (
            f"ctxagent cannot install from {other}, so those dependencies are missing. Give a command that installs "
            f"them, as in --setup '{_OTHER_KINDS[other]}', or --image NAME. Name the test command in `checks.test`."
        )
    return (
        "No project of a known kind was found, so nothing was installed. If it needs dependencies, give --setup CMD "
        "or --image NAME. Name the test command in `checks.test`."
    )


def _probes(recipe: EnvironmentRecipe, checks: ChecksConfig) -> list[_Probe]:
    """A command of the user's cannot be told to only collect, unless it is pytest. Its program must at least exist."""
    if checks.test is None:
        probes = [_Probe(command, project) for project in recipe.projects for command in project.collect]
    else:
        python = next((project for project in recipe.projects if project.ecosystem == "Python"), None)
        probes = [
            _Probe(f"{command} --collect-only -q", python) if _PLAIN_PYTEST.fullmatch(command) else _look_up(command)
            for command in recipe.test_commands(checks)
        ]
    probes += [_look_up(command)._replace(is_for_tests=False) for command in checks.required]
    return [probe for probe in probes if probe.command]


def _look_up(command: str) -> _Probe:
    program = re.match(r"\s*(?:\w+=\S*\s+)*([\w./-]+)(\s|$)", command)
    if not program:
        return _Probe("", None)
    name = shlex.quote(program[1])
    return _Probe(f"type -- {name} >/dev/null 2>&1 || {{ echo bash: {name}: command not found; exit 127; }}", None)


def _finding(probe: _Probe, result: CommandResult, recipe: EnvironmentRecipe, snapshot: Snapshot) -> Finding:
    if result.limit == "time":
        problem = f"`{shortened(probe.command, 200)}` did not end in {COLLECTION_SECONDS} s, so the tests may not load."
        return Finding(command=probe.command, problem=problem)
    if result.exit_code == 0 or (result.exit_code == 5 and "pytest" in probe.command):  # 5 means no tests.
        count = re.search(r"\b(\d+) tests? collected", result.output)
        return Finding(command=probe.command, collected=int(count[1]) if count else None)
    programs = list(dict.fromkeys(_NOT_FOUND.findall(result.output)))
    pattern = ECOSYSTEMS[probe.project.ecosystem].MISSING if probe.project else r"(?!)"
    names = dict.fromkeys(next(filter(None, found.groups())) for found in re.finditer(pattern, result.output))
    tree = Tree(snapshot.paths, snapshot.read)
    own = {posixpath.basename(path).partition(".")[0] for path in (*snapshot.paths, *snapshot.folders)}
    packages = [name for name in names if name not in own]
    if not programs and not packages:
        last = "\n".join([line for line in result.output.splitlines() if line.strip()][-6:])
        problem = f"`{shortened(probe.command, 200)}` cannot load the tests. The issue's bug may be the cause. It said:"
        return Finding(command=probe.command, problem=f"{problem}\n{printable(last[-1200:])}", may_be_the_trees=True)
    is_partial = _SOME_WERE_LOADED.search(result.output) is not None
    what = ("Some tests" if is_partial else "The tests") if probe.is_for_tests else "A required check"
    problem = f"{what} cannot run, because the environment lacks {some_of(programs + packages)}. "
    problem += "Install it, or give the environment with --setup CMD or --image NAME." if programs else _CURE
    # A user who gives their own environment may run the tests in another way than the detected one.
    certain = programs if recipe.request.installs or not probe.project else []
    if probe.project and (recipe.script or recipe.request.installs or recipe.config.image):
        certain += [name for name in packages if _should_be_installed(name, probe.project, tree, own)]
    return Finding(
        command=probe.command,
        problem=problem,
        missing=[] if is_partial or not probe.is_for_tests else certain,
        may_be_the_trees=any("/" in name for name in programs)
        or not all(probe.project and _is_named_in(name, tree, probe.project.inputs) for name in packages),
    )


def _is_named_in(name: str, tree: Tree, paths: Sequence[str]) -> bool:
    word = re.compile(rf"(?i)(?<!\w){re.escape(name).replace('_', '[-_]')}(?!\w)")
    return any(word.search(tree.text(path)) for path in paths)


def _should_be_installed(name: str, project: Project, tree: Tree, own: set[str]) -> bool:
    """A name that is misspelt, or that only the project's code imports and the manifest forgot, is a bug."""
    if _is_named_in(name, tree, project.inputs):
        return True
    known = [*sys.stdlib_module_names, *sorted(own)[:MOST_FILES_READ]]
    if difflib.get_close_matches(name, known, n=1, cutoff=0.75):
        return False
    tests = [path for path in tree.ending(*ECOSYSTEMS[project.ecosystem].SOURCES) if re.search("test|spec", path)]
    return not project.inputs or _is_named_in(name, tree, tests[:MOST_FILES_READ])
