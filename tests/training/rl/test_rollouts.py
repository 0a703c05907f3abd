import pytest

from ctxagent.store import CtxagentError
from ctxagent.store.evaluation import Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Tokens
from ctxagent.training.recipe import RolloutConfig
from ctxagent.training.rl.reward import Reward
from ctxagent.training.rl.rollouts import FaultMonitor, Rollout, from_attempt
from support.actions import WHOLE_FIX
from support.tasks import task

FIRST = Tokens(offset=0, context=[1, 2], sampled=[3, 4], logprobs=[-0.1, -0.2])


def test_the_batch_holds_the_sampled_ids_and_masks_the_rest():
    rollout = Rollout.from_turns([FIRST, Tokens(offset=4, context=[5], sampled=[6], logprobs=[-0.3])], Reward(1, {}))
    assert (rollout.ids, rollout.logprobs) == ([1, 2, 3, 4, 5, 6], [0, 0, -0.1, -0.2, 0, -0.3])
    assert [token for token, sampled in zip(rollout.ids, rollout.loss_mask, strict=True) if sampled] == [3, 4, 6]


def test_a_folded_run_is_masked():
    assert Rollout.from_turns([FIRST, FIRST], Reward(1, {})).fault == "too_long"


@pytest.mark.parametrize(
    ("status", "weight", "reward"),
    [("resolved", 0, 1), ("resolved", 0.25, 1.25), ("forged", 0, 0), ("unresolved", 0, 0), ("infrastructure", 1, None)],
)
def test_the_reward_is_the_grade_plus_grounding_and_never_the_proof(run, repo, status, weight, reward):
    trajectory = run(*WHOLE_FIX).trajectory
    assert trajectory.end.status == "proven"
    first = trajectory.steps[0]
    trajectory.events[1] = first.model_copy(update={"turn": first.turn.model_copy(update={"tokens": FIRST})})
    outcome = Outcome(instance_id="calc-1", status=status)
    assert (
        from_attempt(Task(**task(repo)), outcome, trajectory, RolloutConfig(grounding_weight=weight)).reward == reward
    )


def test_only_batches_in_a_row_without_a_usable_rollout_stop_the_run():
    monitor, crashed = FaultMonitor(group=2), [("crashed", "The server is gone.")] * 2
    for batch in (crashed, [*crashed * 7, (None, "")], crashed, []):
        monitor.check(batch)
    with pytest.raises(CtxagentError, match="The server is gone"):
        monitor.check(crashed)
    with pytest.raises(CtxagentError, match="too long"):
        FaultMonitor(group=2).check([("too_long", "")] * 32)
