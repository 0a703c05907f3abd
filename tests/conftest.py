import os
import signal
from dataclasses import dataclass

import pytest
from hypothesis import settings

from ctxagent.agent import Notice, Result, solve
from ctxagent.common.diffs import touched_paths
from ctxagent.common.files import remove_tree
from ctxagent.store import Trajectory, load_config, read_trajectory
from ctxagent.store.config_sources import merge_settings
from support.actions import CALC, ISSUE
from support.repos import make_repo
from support.servers import ModelServer

# A background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_state(tmp_path_factory):
    """One state folder for all tests, so that environments are built once, and none of the user's settings."""
    home = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("CTXAGENT_", "OPENAI_", "ANTHROPIC_", "GITHUB_", "GH_")):
                patch.delenv(name)
        patch.setenv("CTXAGENT_HOME", str(home))
        patch.setenv("CTXAGENT_SANDBOX_KIND", "bubblewrap")
        yield
    remove_tree(home)


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", {"calc.py": CALC, ".gitignore": "*.log\nbuild/\n"})


@dataclass
class Solved:
    result: Result
    trajectory: Trajectory
    server: ModelServer
    notices: str

    @property
    def replies(self):
        return {reply.id: reply for step in self.trajectory.steps for reply in step.replies}

    @property
    def patch(self):
        return self.result.patch.decode(errors="replace")

    @property
    def patched_files(self):
        return touched_paths(self.result.patch)


@pytest.fixture
def run(repo, tmp_path):
    """Solve with a scripted model in a real sandbox. Keywords are sections of the configuration."""

    def run(*script, repo=repo, issue=ISSUE, out=tmp_path / "out", delivery=None, server=None, **sections):
        events = []
        with ModelServer(script, **(server or {})) as model:
            config = load_config(overrides=merge_settings({"model": {"base_url": model.url}}, sections))
            result = solve(repo, issue, config=config, out=out, delivery=delivery, on_event=events.append)
        notices = "\n".join(event.text for event in events if isinstance(event, Notice))
        return Solved(result, read_trajectory(result.out), model, notices)

    return run
