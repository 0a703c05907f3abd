"""From a graded attempt to one training sequence."""

from dataclasses import dataclass, field
from typing import Literal

from ctxagent.evals.grounding import fix_of, score_against
from ctxagent.store.errors import CtxagentError
from ctxagent.store.evaluation import Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Image, Tokens
from ctxagent.store.trajectory_file import Trajectory

Fault = Literal["crashed", "too_long"]

_CRASHED_GROUPS, _UNUSABLE_GROUPS = 2, 16


@dataclass(frozen=True)
class Rollout:
    """`sampled` marks the ids that the policy drew. `logprobs` are the sampler's there, and 0 elsewhere.

    A rollout with a `fault` has no reward and no tokens: it is in neither the baseline nor the loss.
    """

    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reward: float | None = None
    fault: Fault | None = None
    detail: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    images: tuple[Image, ...] = ()


def joined(turns: list[Tokens], reward: float, scores: dict[str, float], images: tuple[Image, ...] = ()) -> Rollout:
    """The ids are those that the sampler saw and drew. Nothing is tokenised again."""
    ids: list[int] = []
    sampled: list[bool] = []
    logprobs: list[float] = []
    for turn in turns:
        if turn.offset != len(ids):
            return Rollout(fault="too_long", detail="Its history was folded, so it is not one sequence.")
        ids += turn.context + turn.sampled
        sampled += [False] * len(turn.context) + [True] * len(turn.sampled)
        logprobs += [0.0] * len(turn.context) + turn.logprobs
    return Rollout(ids, sampled, logprobs, reward, scores=scores, images=images)


def from_attempt(task: Task, outcome: Outcome, trajectory: Trajectory | None, grounding_weight: float) -> Rollout:
    """The reward is the hardened grade. What the agent itself proved plays no part."""
    if not outcome.is_graded or trajectory is None or trajectory.end is None:
        return Rollout(fault="crashed", detail=outcome.detail)
    turns = [step.turn.tokens for step in trajectory.steps if step.turn.tokens]
    if trajectory.end.stop_reason in ("window", "tokens", "time") or not turns:
        return Rollout(fault="too_long", detail=trajectory.end.error or "It reached a limit on tokens or time.")
    scores = {"resolved": float(outcome.status == "resolved"), "steps": float(trajectory.end.steps)}
    citations = [citation for step in trajectory.steps for reply in step.replies for citation in reply.citations]
    if citations:
        scores["valid_citations"] = sum(citation.verdict == "valid" for citation in citations) / len(citations)
    if fix := fix_of(task):
        scores["grounding"] = score_against(trajectory, fix, task.FAIL_TO_PASS).score
    return joined(turns, scores["resolved"] + grounding_weight * scores.get("grounding", 0), scores)


def has_equal_rewards(group: list[float | None]) -> bool:
    return len(set(group) - {None}) < 2


class Drought:
    """Stops a run whose batches have nothing to learn from. One broken or long task must not."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._faults: list[Fault | None] = []

    def check(self, batch: list[tuple[Fault | None, str]]) -> None:
        """Each rollout's fault and detail."""
        faults = [fault for fault, _ in batch]
        self._faults = [] if None in faults else self._faults + faults
        if batch and self._faults.count("crashed") >= _CRASHED_GROUPS * self._group:
            raise CtxagentError(f"Every rollout failed. The last one: {batch[-1][1]}")
        if len(self._faults) >= _UNUSABLE_GROUPS * self._group:
            raise CtxagentError("Every rollout is too long. Raise `train.max_tokens`, or lower `agent.max_steps`.")
