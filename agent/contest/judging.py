"""Putting stored attempts before the judge."""

import contextlib
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

from ctxagent.agent.episode import budget_spent
from ctxagent.agent.events import Listener
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.judge.location import fingerprint
from ctxagent.agent.judge.transcript import Candidate
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.store.config import Config
from ctxagent.store.contest import Ruling
from ctxagent.store.secrets import redact_secrets
from ctxagent.store.text import encodable, redact
from ctxagent.store.trajectory import Usage
from ctxagent.store.trajectory_file import read_trajectory

NO_JUDGE = "none"


@contextlib.asynccontextmanager
async def contest_judge(config: Config, listener: Listener, policy: Policy) -> AsyncIterator[Judge | None]:
    """The starter policy can write nothing but actions, so it does not judge itself."""
    settings = config.judge
    if settings.name == NO_JUDGE or (policy.model == "starter" and not (settings.name or settings.base_url)):
        yield None
    else:
        async with open_judge(config, listener, policy) as judge:
            yield judge


def judge_digest(config: Config) -> str:
    """Where the policy's own server is has no bearing on a verdict."""
    judge = config.judge
    placeless = config.model_copy(update={"model": config.model.model_copy(update={"base_url": None})})
    return hashlib.sha256(f"{fingerprint(judge.name or '', placeless)} {judge.mode}".encode()).hexdigest()[:12]


async def ask_judge(judge: Judge, folders: dict[int, Path], config: Config, spent: Usage) -> Ruling:
    if limit := budget_spent(config.agent, spent):
        problem = f"The judge was not asked, since the attempts had used up --max-{limit}."
        return Ruling(model=judge.model, settings=judge_digest(config), problem=problem)

    def clean(text: str) -> str:
        text = redact(encodable(text), config.model.secrets)
        return redact_secrets(text) if config.agent.redact else text

    candidates = [
        Candidate(read_trajectory(folder), clean((folder / PATCH_NAME).read_bytes().decode(errors="replace")))
        for folder in folders.values()
    ]
    judgement = await judge.runs(clean(candidates[0].trajectory.start.issue), candidates)
    scores = {number: score for number, score in zip(folders, judgement.scores, strict=True) if score is not None}
    return Ruling(
        model=judgement.model,
        settings=judge_digest(config),
        # One score compares with nothing.
        scores=scores if len(scores) > 1 else {},
        explanations={
            number: clean(text) for number, text in zip(folders, judgement.explanations, strict=True) if text
        },
        problem=clean(judgement.problem) or None,
        usage=judgement.usage,
    )
