"""The trainer's gradients, against the formulas written out on full logits."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch
from transformers import AutoModelForCausalLM

from ctxagent.common.errors import CtxagentError
from ctxagent.store.training import read_metrics
from ctxagent.training.model import save_adapter
from ctxagent.training.recipe import SelectionConfig
from ctxagent.training.rl import trainer as trainer_module
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.rl.trainer import ContextRLTrainer, selection_weight
from support import learning
from support.learning import LETTERS, QUESTIONS, Fit, flat, sampled_rollouts

GRPO = {"method": "grpo"}


def gradient_of(model, loss):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    return flat(torch.autograd.grad(loss(loaded), list(loaded.parameters())))


def policy_gradient(model, rollouts, group=2, factor=lambda advantage, position: 1):
    """Only sampled tokens appear in it, each times its `factor`."""

    def loss(loaded):
        terms = []
        for place, rollout in enumerate(rollouts):
            peers = [each.reward for each in rollouts[place - place % group :][:group] if each.reward is not None]
            if rollout.reward is not None:
                advantage = (rollout.reward - fmean(peers)) / (stdev(peers) + 1e-4)
                logprobs = loaded(torch.tensor([rollout.ids])).logits[0].log_softmax(-1)
                sampled = [n for n, counts in enumerate(rollout.loss_mask) if counts]
                terms += [-advantage * factor(advantage, n) * logprobs[n - 1, rollout.ids[n]] for n in sampled]
        return torch.stack(terms).mean()

    return gradient_of(model, loss)


def selection_gradient(model, pairs=3):
    def loss(loaded):
        terms = []
        for ids, correct in (QUESTIONS.at(position, 0, both_orders=False) for position in range(pairs)):
            logits = loaded(torch.tensor([ids])).logits[0, -1]
            margin = logits[LETTERS[correct]].max() - logits[LETTERS["B" if correct == "A" else "A"]].max()
            terms.append(-torch.sigmoid(margin.clamp(-5, 5)).log())
        return torch.stack(terms).mean()

    return gradient_of(model, loss)


def assert_close(ours, expected):
    assert expected.norm() > 1e-3
    assert (ours - expected).norm() / expected.norm() < 1e-4


def altered(change):
    return lambda trainer, numbers: list(map(change, sampled_rollouts(trainer, numbers), numbers))


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return Fit(model, tmp_path_factory.mktemp("plain"), train=GRPO)


@pytest.fixture(scope="module")
def both_terms(model, plain):
    return policy_gradient(model, plain.rollouts) + 0.3 * selection_gradient(model)


def test_observations_get_no_gradient(model, plain, tmp_path):
    assert_close(plain.gradients[0], policy_gradient(model, plain.rollouts))

    def with_more_output(rollout, _):
        longer = {"ids": [*rollout.ids, 7, 8, 9], "logprobs": [*rollout.logprobs, -1, -2, -3]}
        return replace(rollout, **longer, loss_mask=rollout.loss_mask + [False] * 3)

    assert_close(Fit(model, tmp_path, altered(with_more_output), train=GRPO).gradients[0], plain.gradients[0])


def test_a_weight_of_zero_is_plain_grpo(model, tmp_path):
    grpo = Fit(model, tmp_path / "grpo", train=GRPO | {"steps": 2})
    contextrl = Fit(model, tmp_path / "contextrl", train={"steps": 2}, selection={"weight": 0})
    assert torch.equal(contextrl.weights, grpo.weights) and not torch.equal(*grpo.gradients)


@pytest.mark.parametrize("train", [{"micro_batch": 1}, {"micro_batch": 4}, {"micro_batch": 2, "recompute": True}])
def test_the_gradient_is_the_papers_however_it_is_accumulated(model, plain, both_terms, tmp_path, train):
    fit = Fit(model, tmp_path, train=train, selection={"micro_batch": train["micro_batch"]})
    assert_close(fit.gradients[0], both_terms)
    (step,) = read_metrics(tmp_path)
    assert step.values["grad_norm/policy"] == pytest.approx(plain.gradients[0].norm().item(), rel=1e-3)
    assert step.values["grad_norm/selection"] == pytest.approx(0.3 * selection_gradient(model).norm().item(), rel=1e-3)
    assert step.values["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("recompute", [False, True])
def test_a_shared_beginning_is_computed_once_for_the_same_gradient(model, tmp_path, monkeypatch, recompute):
    """Two of the rollouts also share their first turn, and two are the same throughout."""

    def with_one_prompt(trainer, numbers):
        first, second, third, _ = sampled_rollouts(trainer, numbers)
        prompt = {"ids": list(range(200, 240)), "loss_mask": [False] * 40}
        rollouts = []
        for reward, parts in enumerate([(first, second), (first, third), (second,), (second,)]):
            fields = {
                name: own + [each for part in parts for each in getattr(part, name)] for name, own in prompt.items()
            }
            ids = torch.tensor(fields["ids"])
            logprobs = trainer.model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
            rollouts.append(Rollout(**fields, logprobs=[0, *logprobs.tolist()], reward=reward**2))
        return rollouts

    layouts, score = [], trainer_module.score
    monkeypatch.setattr(trainer_module, "score", lambda *a, **k: layouts.append(a[2]) or score(*a, **k))
    fit = Fit(
        model, tmp_path, with_one_prompt, train=GRPO | {"recompute": recompute}, rollouts={"tasks": 1, "group": 4}
    )
    assert_close(fit.gradients[0], policy_gradient(model, fit.rollouts, group=4))
    (tree,) = layouts
    assert tree.labels.numel() < sum(len(rollout.ids) for rollout in fit.rollouts) - 3 * 40


def test_the_automatic_weight_balances_the_two_gradients(model, plain, tmp_path):
    fit = Fit(model, tmp_path, selection={"weight": "auto"})
    policy, selection = plain.gradients[0], selection_gradient(model)
    assert_close(fit.gradients[0], policy + 0.5 * policy.norm() / selection.norm() * selection)
    history = [{"grad_norm/policy": norm, "grad_norm/selection_unweighted": 4} for norm in (1, 3, 0)]
    assert selection_weight(SelectionConfig(), history) == 0.25  # The step of equal rewards does not count.


@pytest.mark.full
def test_two_processes_give_the_gradient_of_one(model, both_terms, tmp_path):
    """Three pairs do not divide between them."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*launcher, learning.__file__, model, tmp_path], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"gradients-{rank}.pt")[0], both_terms)


@pytest.mark.parametrize("drop", [False, True])
def test_selection_still_trains_when_all_rewards_are_equal(model, tmp_path, drop):
    fit = Fit(model, tmp_path, altered(lambda rollout, _: replace(rollout, reward=0)), loss={"drop_equal_groups": drop})
    assert_close(fit.gradients[0], 0.3 * selection_gradient(model))


def test_a_crashed_rollout_is_in_neither_the_baseline_nor_the_mean(model, tmp_path):
    collect = altered(lambda rollout, number: Rollout(fault="crashed") if number == 1 else rollout)
    fit = Fit(model, tmp_path, collect, train=GRPO, rollouts={"tasks": 1, "group": 4})
    assert_close(fit.gradients[0], policy_gradient(model, fit.rollouts, group=4))
    assert read_metrics(tmp_path)[0].values["rollouts/crashed"] == 0.25


@pytest.mark.parametrize(("gap", "weight"), [(0.012, math.exp(0.012)), (-1, math.exp(-1)), (3, 2)])
def test_importance_weights_are_per_token_and_truncated(model, plain, tmp_path, gap, weight):
    collect = altered(lambda rollout, _: replace(rollout, logprobs=[value - gap for value in rollout.logprobs]))
    assert_close(Fit(model, tmp_path, collect, train=GRPO).gradients[0], weight * plain.gradients[0])


@pytest.mark.parametrize(
    ("ratio", "if_better", "if_worse"),
    [(0.79, 0.79, 0), (0.81, 0.81, 0.81), (1.27, 1.27, 1.27), (1.29, 0, 1.29), (9.9, 0, 9.9), (10.1, 0, 0)],
)
def test_a_ratio_past_a_clip_bound_stops_the_gradient_of_one_sign(
    model, tmp_path, monkeypatch, ratio, if_better, if_worse
):
    """The bounds are 0.8, 1.28 and the dual clip's 10. Unclipped, a token's gradient is `ratio` times the plain one.

    The batch comes from an older policy, under which every other token had `1 / ratio` times its probability now.
    """
    score = ContextRLTrainer._generate_and_score_completions

    def scored_by_the_older_policy(trainer, inputs):
        batch = score(trainer, inputs)
        return batch | {"old_per_token_logps": batch["sampling_per_token_logps"]}

    def sampled_by_the_older_policy(rollout, _):
        logprobs = [value - math.log(ratio) if n % 2 else value for n, value in enumerate(rollout.logprobs)]
        return replace(rollout, logprobs=logprobs)

    def factor(advantage, position):
        if position % 2 == 0:
            return 1
        return if_better if advantage > 0 else if_worse

    monkeypatch.setattr(ContextRLTrainer, "_generate_and_score_completions", scored_by_the_older_policy)
    fit = Fit(model, tmp_path, altered(sampled_by_the_older_policy), train=GRPO)
    assert_close(fit.gradients[0], policy_gradient(model, fit.rollouts, factor=factor))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_resumed_run_equals_an_unbroken_one(model, tmp_path, rank):
    """Over two epochs of pairs, with two steps to a batch, a KL term, and for LoRA an adapter to start from."""
    if rank:
        save_adapter(Fit(model, tmp_path / "warm", lora={"rank": rank}).model, model := tmp_path / "adapter")
    settings = {
        "train": {"steps": 4, "save_steps": 1, "schedule": "cosine"},
        "rollouts": {"steps": 2},
        "loss": {"kl": 0.1},
        "selection": {"weight": "auto"},
        "lora": {"rank": rank},
    }
    whole = Fit(model, tmp_path / "whole", **settings)

    def dies_in_the_second_batch(trainer, numbers):
        if numbers.start:
            raise KeyboardInterrupt
        return sampled_rollouts(trainer, numbers)

    with pytest.raises(KeyboardInterrupt):
        Fit(model, tmp_path / "broken", dies_in_the_second_batch, **settings)
    checkpoint = type(whole.folder)(tmp_path / "broken").last_checkpoint("rl")
    resumed = Fit(model, tmp_path / "broken", resume=str(checkpoint), **settings)
    assert len(resumed.gradients) == 2 and resumed.rollouts == whole.rollouts[4:]
    assert torch.equal(resumed.weights, whole.weights)


def test_a_nan_stops_the_run_before_it_reaches_the_weights(model, tmp_path):
    def poisons_the_second_step(trainer, numbers):
        if numbers.start:
            next(trainer.model.parameters()).register_hook(lambda gradient: gradient * math.nan)
        return sampled_rollouts(trainer, numbers)

    with pytest.raises(CtxagentError, match="NaN or infinite at step 2"):
        Fit(model, tmp_path, poisons_the_second_step, train={"steps": 3, "save_steps": 1})
    (checkpoint,) = (tmp_path / "checkpoints/rl").glob("checkpoint-*")
    assert flat(AutoModelForCausalLM.from_pretrained(checkpoint).parameters()).isfinite().all()
