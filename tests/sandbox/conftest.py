import asyncio
import contextlib

import pytest

from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.git import head_commit
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import EnvironmentConfig, SandboxConfig
from support.docker import IMAGE, needs_docker


class Blocking:
    """A workspace whose methods wait for their result, so that tests read from top to bottom."""

    def __init__(self, runner, workspace, stack):
        self._runner, self._stack = runner, stack
        self.workspace = workspace
        stack.callback(self.close)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(getattr(self.workspace, name)(*args, **kwargs))

    def run(self, command, timeout=120, **options):
        return self._runner.run(self.workspace.run(command, timeout=timeout, **options))

    def output(self, command):
        outcome = self.run(command)
        assert outcome.exit_code == 0, outcome.output
        return outcome.output

    def patched(self, patch):
        """A workspace with the patch, in the environment that it describes, and what is said of that environment."""
        manager = patched_environment(self.workspace.environment, patch, lambda text: None)
        result = self._runner.run(manager.__aenter__())
        self._stack.callback(lambda: self._runner.run(manager.__aexit__(None, None, None)))
        return Blocking(self._runner, self._runner.run(Workspace.start(result.environment, patch)), self._stack), result

    def extended(self, steps):
        environment = self._runner.run(self.workspace.environment.extended(steps, lambda text: None))
        self._stack.callback(environment.close)
        return Blocking(self._runner, self._runner.run(Workspace.start(environment)), self._stack)

    def fork(self):
        return Blocking(self._runner, self._runner.run(self.workspace.fork()), self._stack)


@pytest.fixture(params=["bubblewrap", "copying", pytest.param("docker", marks=[pytest.mark.full, needs_docker])])
def kind(request):
    return request.param


@pytest.fixture
def start(kind):
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def start(repo, limits=None, progress=lambda text: None, history=False, **environment):
            config = SandboxConfig(kind="docker" if kind == "docker" else "bubblewrap", **(limits or {}))
            backend = stack.enter_context(contextlib.closing(open_backend(config)))
            if kind == "copying":
                backend.has_overlay = False
            snapshot = stack.enter_context(contextlib.closing(take_snapshot(repo)))
            if history:  # Without it, tests with the same files share one Docker image.
                shown = snapshot.with_history(find_history(repo, head_commit(repo)))
                snapshot = stack.enter_context(contextlib.closing(shown))
            recipe = choose_recipe(
                snapshot, EnvironmentConfig(image=IMAGE if kind == "docker" else None, **environment)
            )
            prepared = stack.enter_context(contextlib.closing(runner.run(backend.prepare(snapshot, recipe, progress))))
            return Blocking(runner, runner.run(Workspace.start(prepared)), stack)

        yield start
