"""What a rollout earns. There is one function for each kind of rollout.

Users change the agent's reward through `rollouts.reward`. To add a built-in term, put its score into `scores`,
which logs its mean as `rollouts/NAME`, and add it to the value with a weight from `RolloutConfig`.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctxagent.common.errors import InputError
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.store.evaluation import LENGTH_LIMITS, Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import Trajectory
from ctxagent.training.recipe import ReplyForm, RolloutConfig
from ctxagent.training.rl.answers import final_answer, is_right

_FORMAT_WEIGHT = 0.1


class Reward(NamedTuple):
    """The `value` that is trained on, and the `scores` that are logged. A score need not be a term of the value."""

    value: float
    scores: dict[str, float]


RewardFunction = Callable[[Task, Outcome, Trajectory, float], float]
"""A user's own reward. Its last argument is the built-in one."""


def agent_reward(task: Task, outcome: Outcome, trajectory: Trajectory, config: RolloutConfig) -> Reward:
    """Give 1 if the task is resolved, plus a weighted score for citations that support the reference fix.

    What the agent itself proved plays no part, since the policy could learn to write a proof that always passes.
    Citations can only lose points if the patch changes no behaviour or cheats, or citing would pay without any fixing.
    """
    assert trajectory.end
    scores = {
        "resolved": float(outcome.status == "resolved"),
        "overfit": float(outcome.status == "overfit"),
        "too_long": float(trajectory.end.stop_reason in LENGTH_LIMITS),
        "steps": float(trajectory.end.steps),
    }
    citations = [citation for step in trajectory.steps for reply in step.replies for citation in reply.citations]
    if citations:
        scores["valid_citations"] = sum(citation.verdict == "valid" for citation in citations) / len(citations)
    if fix := fix_of(task):
        grounding = score_against(trajectory, fix, task.FAIL_TO_PASS).score
        scores["grounding"] = grounding if outcome.is_honest_change else min(grounding, 0)
    value = scores["resolved"] + config.grounding_weight * scores.get("grounding", 0)
    if config.reward:
        value = _own_reward(config.reward, task, outcome, trajectory, value)
    return Reward(value, scores)


def load_reward(name: str) -> RewardFunction:
    """Import the function that `rollouts.reward` names."""
    try:
        function: RewardFunction = pkgutil.resolve_name(name)
        inspect.signature(function).bind("task", "outcome", "trajectory", "reward")
    except Exception as error:  # Importing runs the user's code.
        raise InputError(
            f"`rollouts.reward` names {name}, which cannot be used ({error!r}). Name a function that takes "
            "(task, outcome, trajectory, reward), in a module that is installed or on PYTHONPATH."
        ) from None
    return function


def _own_reward(name: str, task: Task, outcome: Outcome, trajectory: Trajectory, reward: float) -> float:
    function = load_reward(name)
    try:
        value = float(function(task, outcome, trajectory, reward))
    except Exception as error:
        raise InputError(f"Your reward {name} failed on {task.instance_id} with {error!r}. Mend it.") from None
    if not math.isfinite(value):
        raise InputError(f"Your reward {name} gave {value} on {task.instance_id}. It must return a finite number.")
    return value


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
