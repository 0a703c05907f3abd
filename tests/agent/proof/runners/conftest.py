import asyncio
import contextlib

import pytest

from ctxagent.agent.proof.runners import Suite
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.files import File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import EnvironmentConfig, SandboxConfig
from support.repos import make_repo


class Project:
    """A project in a real sandbox, whose methods wait for their result."""

    def __init__(self, runner, workspace):
        self._runner, self.workspace = runner, workspace
        self.suite = None

    def run(self, command, timeout=120, **selection):
        self.suite = Suite(command, self.workspace.snapshot)
        return self._runner.run(self.suite.run(self.workspace, timeout=timeout, **selection))

    def shell(self, command):
        return self._runner.run(self.workspace.run(command, timeout=120))

    def pasted(self, run, *tests):
        """Run the last suite's command for some of a run's tests, without any hook."""
        return self.shell(self.suite.command_for({test: run.results[test] for test in tests}))

    def write(self, files):
        self._runner.run(self.workspace.write({path: File(text.encode()) for path, text in files.items()}))

    def changes(self):
        return [change.path for change in self._runner.run(self.workspace.changes())]


@pytest.fixture
def project(tmp_path):
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def start(files, mounts=(), setup="true", **environment):
            config = SandboxConfig(kind="bubblewrap", mounts=list(map(str, mounts)))
            backend = stack.enter_context(contextlib.closing(open_backend(config)))
            snapshot = stack.enter_context(contextlib.closing(take_snapshot(make_repo(tmp_path / "project", files))))
            recipe = choose_recipe(snapshot, EnvironmentConfig(setup=setup, setup_inputs=[], **environment))
            prepared = runner.run(backend.prepare(snapshot, recipe, lambda text: None))
            stack.callback(prepared.close)
            workspace = runner.run(Workspace.start(prepared))
            stack.callback(lambda: runner.run(workspace.close()))
            return Project(runner, workspace)

        yield start


@pytest.fixture
def statuses():
    return lambda run: {test: result.status for test, result in run.results.items()}
