from dataclasses import replace

import pytest

from ctxagent.common.records import updated
from ctxagent.store import CtxagentError, InputError
from ctxagent.store.evaluation import Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Tokens
from ctxagent.training.recipe import RolloutConfig
from ctxagent.training.rl.reward import Reward, load_reward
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


@pytest.fixture
def reward_of(run, repo):
    def reward_of(actions, status="resolved", stop_reason=None, changes_nothing=False, **settings):
        trajectory = run(*actions).trajectory
        first = trajectory.steps[0]
        trajectory.events[1] = updated(first, turn=updated(first.turn, tokens=FIRST))
        if stop_reason:
            trajectory = replace(trajectory, end=updated(trajectory.end, stop_reason=stop_reason))
        outcome = Outcome(instance_id="calc-1", status=status, changes_nothing=changes_nothing)
        return from_attempt(Task(**task(repo)), outcome, trajectory, RolloutConfig(**settings))

    return reward_of


@pytest.mark.parametrize(
    ("how", "reward"),
    [
        ({}, 1.25),
        ({"status": "unresolved"}, 0.25),
        ({"status": "unresolved", "changes_nothing": True}, 0),
        ({"status": "forged"}, 0),
        ({"status": "overfit"}, 0),
        ({"status": "infrastructure"}, None),
    ],
)
def test_the_reward_is_the_grade_plus_grounding_and_never_the_proof(reward_of, how, reward):
    assert reward_of(WHOLE_FIX, grounding_weight=0.25, **how).reward == reward


def test_a_rollout_past_the_token_limit_is_graded_as_it_stands_and_counted(reward_of):
    rollout = reward_of(WHOLE_FIX, "unresolved", stop_reason="window")
    assert (rollout.reward, rollout.fault, rollout.scores["too_long"], rollout.ids) == (0, None, 1, [1, 2, 3, 4])


def test_a_users_reward_replaces_the_built_in_one_and_its_faults_are_explained(reward_of, tmp_path, monkeypatch):
    code = "def halved(task, outcome, trajectory, reward):\n    return reward / 2\ndef short(task):\n    pass\n"
    (tmp_path / "own_rewards.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert reward_of(WHOLE_FIX, reward="own_rewards:halved").reward == 0.5
    for name in ("own_rewards:short", "own_rewards:missing", "no_such_module:f"):
        with pytest.raises(InputError, match="task, outcome, trajectory, reward"):
            load_reward(name)


def test_only_batches_in_a_row_without_a_usable_rollout_stop_the_run():
    monitor, crashed = FaultMonitor(group=2), [("crashed", "The server is gone.")] * 2
    for batch in (crashed, [*crashed * 7, (None, "")], crashed, []):
        monitor.check(batch)
    with pytest.raises(CtxagentError, match="The server is gone"):
        monitor.check(crashed)
    with pytest.raises(CtxagentError, match="too long"):
        FaultMonitor(group=2).check([("too_long", "")] * 32)
