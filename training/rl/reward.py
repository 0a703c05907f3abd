"""What a rollout earns. There is one function for each kind of rollout.

To add a term, put its score into `scores`, which logs its mean as `rollouts/NAME`, and add it to the value with a
weight from `RolloutConfig`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.store.evaluation import Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import Trajectory
from ctxagent.training.recipe import ReplyForm, RolloutConfig
from ctxagent.training.rl.answers import final_answer, is_right

_FORMAT_WEIGHT = 0.1


class Reward(NamedTuple):
    """The `value` that is trained on, and the `scores` that are logged. A score need not be a term of the value."""

    value: float
    scores: dict[str, float]


def agent_reward(task: Task, outcome: Outcome, trajectory: Trajectory, config: RolloutConfig) -> Reward:
    """Give 1 if the task's own tests pass, plus a weighted score for citations that support the reference fix.

    What the agent itself proved plays no part, since the policy could learn to write a proof that always passes.
    """
    assert trajectory.end
    scores = {"resolved": float(outcome.status == "resolved"), "steps": float(trajectory.end.steps)}
    citations = [citation for step in trajectory.steps for reply in step.replies for citation in reply.citations]
    if citations:
        scores["valid_citations"] = sum(citation.verdict == "valid" for citation in citations) / len(citations)
    if fix := fix_of(task):
        scores["grounding"] = score_against(trajectory, fix, task.FAIL_TO_PASS).score
    value = scores["resolved"] + config.grounding_weight * scores.get("grounding", 0)
    return Reward(value, scores)


def visual_reward(reply: str, right: Sequence[str], form: ReplyForm, *, cut_short: bool) -> Reward:
    """Give 0.9 for the right answer to a visual question and 0.1 for the reply's format, as the paper does.

    A `reasoned` reply has the format if it ends its thinking. A `short` one must be the answer alone, on one line.
    """
    if form == "reasoned":
        answer, has_format = final_answer(reply), "</think>" in reply
    else:
        answer, has_format = reply, not cut_short and len(reply.strip().splitlines()) == 1
    scores = {"accuracy": float(is_right(answer, right)), "format": float(has_format)}
    value = (1 - _FORMAT_WEIGHT) * scores["accuracy"] + _FORMAT_WEIGHT * scores["format"]
    return Reward(value, scores)


def letter_reward(sampled: Sequence[int], right: Sequence[int]) -> Reward:
    """Give 1 if a token of the `right` letter was sampled for a selection question. Only `da-rl` asks those."""
    value = float(any(token in right for token in sampled))
    return Reward(value, {"right_letter": value})
