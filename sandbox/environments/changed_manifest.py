"""The environment that a patch describes, if it changes the project's dependencies or compiled extensions.

A model or a stranger wrote the patch. So the base's environment is extended in two steps: one downloads, with the
network and without the patch, and one installs, without the network. `Update` says what each may do.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import chain

from ctxagent.common.errors import SandboxError
from ctxagent.common.text import printable, shortened, some_of
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.environments.ecosystem import Project, SetupStep, UntestableError, Update, in_folder
from ctxagent.sandbox.environments.recipe import ECOSYSTEMS, SHELL_FUNCTIONS, EnvironmentRecipe, find_projects
from ctxagent.sandbox.environments.setup import SetupError
from ctxagent.sandbox.environments.tree import Tree, is_inside
from ctxagent.sandbox.files import Files

_OTHER_MANIFEST = re.compile(
    r"(^|/)(pom\.xml|build\.gradle(\.kts)?|Gemfile(\.lock)?|composer\.(json|lock)|mix\.(exs|lock)|environment\.ya?ml"
    r"|[^/]*\.csproj|pubspec\.(yaml|lock)|Package\.swift|conanfile\.(py|txt)|vcpkg\.json)$"
)
_NOT_INSTALLED = "that project is not installed in the base's environment"
_NAMES_AN_INDEX = re.compile(r"(?i)index|registry|find-links|proxy| -[if] ")


@dataclass(frozen=True)
class PatchedEnvironment:
    environment: Environment
    """Its snapshot is still the base tree, so the patch's files must be written into each workspace."""
    manifests: list[str] = field(default_factory=list)
    """The patch's paths that made the environment differ."""
    untested: str | None = None
    """A sentence for the result, if a change of dependencies could not be put into effect."""


@contextlib.asynccontextmanager
async def patched_environment(
    environment: Environment, patch: Files, progress: Progress
) -> AsyncIterator[PatchedEnvironment]:
    """Give the environment that `patch` describes, which is `environment` itself if no dependency changes.

    It may hold extensions that were compiled from the patch, so it is right only for workspaces that have the patch.
    """
    patch = {path: file for path, file in patch.items() if not path.startswith("/") and not (file and file.unread)}
    changed = [
        path
        for path in sorted(patch)
        if (_OTHER_MANIFEST.search(path) or any(ecosystem.affects(path) for ecosystem in ECOSYSTEMS.values()))
        and patch[path] != environment.snapshot.read(path)
    ]
    updates, problems = await asyncio.to_thread(_plan, environment, patch, changed) if changed else ([], [])
    manifests = sorted({path for _, update in updates for path in update.manifests})
    extended = None
    if updates:
        progress("Installing the patch's dependencies")
        try:
            extended = await environment.extended(_steps(updates, patch), progress)
            problems += [_sentence(manifests, warning) for warning in extended.warnings]
        except SetupError as error:
            problems.append(_sentence(manifests, error.reason))
        except SandboxError as error:
            problems.append(_sentence(manifests, str(error)))
    try:
        yield PatchedEnvironment(extended or environment, manifests if extended else [], " ".join(problems) or None)
    finally:
        if extended:
            extended.close()


def _plan(environment: Environment, patch: Files, changed: list[str]) -> tuple[list[tuple[Project, Update]], list[str]]:
    """The updates that can be made, and a sentence for each change that cannot."""
    recipe, snapshot = environment.recipe, environment.snapshot
    base = Tree(snapshot.paths, snapshot.read, recipe.enclosing)
    patched = base.patched(patch)
    afterwards = {(each.ecosystem, each.folder): each for each in chain(*find_projects(patched, recipe.request))}
    updates, problems = [], []
    for before in (*recipe.projects, *recipe.left_out):
        after = afterwards.pop((before.ecosystem, before.folder), None)
        ecosystem = ECOSYSTEMS[before.ecosystem]
        inputs = {*before.inputs, *(after.inputs if after else ())}
        paths = [p for p in changed if ecosystem.affects(p) and (is_inside(p, before.folder) or p in inputs)]
        try:
            if broken := [path for path in paths if path in inputs and patched.is_malformed(path)]:
                raise UntestableError(f"{broken[0]} cannot be read")
            if not after and before.install and inputs.intersection(paths):
                raise UntestableError("the patch removes that project")
            if after and paths and (update := ecosystem.update(before, after, base, patched, paths)):
                if not (obstacle := _obstacle(recipe, before)):
                    updates.append((before, update))
                elif not update.is_only_metadata:
                    raise UntestableError(obstacle)
        except UntestableError as error:
            problems.append(_sentence([path for path in paths if path in inputs] or paths, str(error)))
    for project in afterwards.values():
        if (project.install or not recipe.request.installs) and (
            paths := [path for path in changed if path in project.inputs]
        ):
            problems.append(_sentence(paths, _NOT_INSTALLED))
    if others := [path for path in changed if _OTHER_MANIFEST.search(path)]:
        problems.append(_sentence(others, "ctxagent does not know how to install it"))
    return updates, problems


def _obstacle(recipe: EnvironmentRecipe, project: Project) -> str | None:
    """Why this project's environment cannot be updated, if it cannot."""
    if project not in recipe.projects:
        return _NOT_INSTALLED
    if not recipe.follows_patches:
        return "a task's environment is fixed"
    if not recipe.request.installs and (recipe.config.image or not recipe.script):
        return "the environment is your own, and ctxagent did not install it"
    if not recipe.request.installs and _NAMES_AN_INDEX.search(recipe.script):
        return "your set-up command chooses its own index"
    if project.ecosystem == "Python" and recipe.python is None:
        return "your set-up command makes no Python environment"
    return None


def _steps(updates: list[tuple[Project, Update]], patch: Files) -> list[SetupStep]:
    """Every download comes before any installation, so that nothing new is in place while there is a network."""

    def script(project: Project, body: str) -> str:
        return f"{SHELL_FUNCTIONS}{in_folder(project.folder, ':')} || exit\n{body}"

    fetches = [SetupStep(script(project, u.fetch), u.files, has_network=True) for project, u in updates]
    installs = [
        SetupStep(script(project, u.install), {**(patch if u.builds_patch else {}), **u.files}, has_network=False)
        for project, u in updates
        if u.install
    ]
    return fetches + installs


def _sentence(paths: list[str], reason: str) -> str:
    reason = shortened(" ".join(printable(reason).split()), 300).rstrip(".")
    return f"The change of dependencies in {some_of(paths)} was not tested: {reason}."
