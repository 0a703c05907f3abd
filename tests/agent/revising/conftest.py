import asyncio
import itertools
from types import SimpleNamespace

import pytest

from ctxagent.agent import Notice, revise
from ctxagent.agent.verify.verify import Reviewer, verify
from ctxagent.store import load_config, read_trajectory
from ctxagent.store.config_sources import merge_settings
from support.github import hub  # noqa: F401
from support.servers import ModelServer


@pytest.fixture
def revised(tmp_path):
    """Revise with a scripted model in a real sandbox. Other keywords are sections of the configuration."""
    numbers = itertools.count(2)

    def revised(target, message, *script, delivery=None, repo=None, out=None, attach=(), **sections):
        events, out = [], out or tmp_path / f"run-{next(numbers)}"
        with ModelServer(script) as model:
            config = load_config(overrides=merge_settings({"model": {"base_url": model.url}}, sections))
            options = {"repo": repo, "attach": attach, "delivery": delivery, "on_event": events.append}
            result = revise(target, message, config=config, out=out, **options)
        trajectory = read_trajectory(result.out)
        return SimpleNamespace(
            result=result,
            out=result.out,
            trajectory=trajectory,
            prompt=trajectory.briefing.task_prompt,
            replies={reply.id: reply for step in trajectory.steps for reply in step.replies},
            notices="\n".join(event.text for event in events if isinstance(event, Notice)),
        )

    return revised


@pytest.fixture
def verified():
    def verified(folder, repo=None, **options):
        return asyncio.run(verify(folder, Reviewer(config=load_config(), repo=repo and str(repo), **options)))

    return verified
