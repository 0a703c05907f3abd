"""The judge's training, on small random models."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from ctxagent.agent.judge.passages import whole
from ctxagent.agent.judge.question import JudgeQuestion
from ctxagent.common.errors import InputError
from ctxagent.store.training import read_metrics
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.examples import load_examples
from ctxagent.training.judge.recipe import load_judge_recipe
from ctxagent.training.judge.train import check_model
from ctxagent.training.judge.trainer import arguments, collate, learn, make_trainer, mean_logprobs
from ctxagent.training.presets import JUDGE_PRESETS, preset_names
from ctxagent.training.starting_model import StartingModel, starting_model
from support import context_parallel
from support.context_parallel import EXAMPLES, gradient, load, loss_of
from support.judging import command, judged, official_row, random_scalar_model
from support.tasks import save_rows

LESSON = {"id": "x", "task": "Why?", "answer": "So.", "critical": [[], []], "length": "4k", "by": ["teacher"]}
LESSON |= {"judgement": "Yes.\n[Score: 9]", "losers": ["No.\n[Score: 0]"], "labels": "model-labelled"}


@pytest.fixture(scope="module")
def scalar(tmp_path_factory):
    return random_scalar_model(tmp_path_factory.mktemp("scalar"))


def plain_gradient(model, method):
    """Line by line, with every position's logits."""
    values = []
    for prompt, target in EXAMPLES[method]:
        logits = model(torch.tensor([[*prompt, *target]])).logits[0]
        values.append(
            logits.log_softmax(-1)[len(prompt) - 1 :][range(len(target)), target].mean() if target else logits[0]
        )
    loss_of(method, torch.stack(values)).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def assert_close(ours, plain):
    assert (ours - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("method", EXAMPLES)
def test_the_trainers_gradient_is_the_formulas(scalar, method, tmp_path):
    """Over two accumulated copies of one example."""
    gradients = []

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))

    recipe = load_judge_recipe("cpu", None, {"train": {"method": method, "max_grad_norm": 1e6, "recompute": True}})
    tokenizer = transformers.AutoTokenizer.from_pretrained(scalar)
    trainer = make_trainer(load(scalar, method), tokenizer, [EXAMPLES[method]] * 2, recipe, TrainingFolder(tmp_path))
    trainer.add_callback(Keep())
    trainer.train()
    assert_close(*gradients, plain_gradient(load(scalar, method), method))


def test_a_resumed_scalar_run_ends_with_the_same_weights(scalar, tmp_path):
    train = {"method": "scalar", "steps": 4, "batch": 1, "save_steps": 2}
    recipe = load_judge_recipe("cpu", None, {"train": train, "model": {"name": str(scalar / "base")}})
    folder, weights = TrainingFolder(tmp_path), []
    for _ in range(2):
        learn(recipe, starting_model(recipe.shared()), [EXAMPLES["scalar"]] * 4, folder)
        weights.append(torch.cat([each.detach().flatten() for each in load(tmp_path, "scalar").parameters()]))
        shutil.rmtree(folder.latest_checkpoint())
    assert_close(*weights)
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 4 + 2


def test_the_lm_head_never_sees_the_context(scalar):
    model, shapes = load(scalar, "logo"), []
    model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:2]))
    mean_logprobs(model, collate([line._replace(prompt=[9] * 2000) for line in EXAMPLES["logo"]]))
    assert shapes == [(3, 12)]


@pytest.mark.full
def test_two_processes_that_share_each_sequence_give_the_gradient_of_one(scalar, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, context_parallel.__file__, scalar, tmp_path], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for method in EXAMPLES:
        assert_close(torch.load(tmp_path / f"{method}-1.pt"), gradient(load(scalar, method), method))


def test_the_cluster_preset_asks_accelerate_for_context_parallelism(tmp_path):
    assert all(load_judge_recipe(name, None, {}).model.name for name in preset_names(JUDGE_PRESETS))
    recipe = load_judge_recipe("cluster", None, {"launch": {"context_parallel": 4}})
    settings = arguments(recipe, TrainingFolder(tmp_path))
    parallelism = settings["parallelism_config"]
    assert (parallelism.cp_size, parallelism.dp_shard_size, settings["gradient_accumulation_steps"]) == (4, 2, 16)
    assert settings["fsdp_config"]["version"] == 2
    with pytest.raises(InputError, match="sliding or linear"):
        check_model(StartingModel("m", None, transformers.MistralConfig(sliding_window=64), None), recipe)
    with pytest.raises(InputError, match="must divide"):
        load_judge_recipe("cluster", None, {"launch": {"context_parallel": 3}})


def examples_of(scalar, method, **data):
    recipe = load_judge_recipe("cpu", None, {"train": {"method": method, "max_tokens": 1024}, "data": data})
    tokenizer = transformers.AutoTokenizer.from_pretrained(scalar)
    return asyncio.run(load_examples(recipe, tokenizer)), tokenizer


def test_sft_has_the_judges_own_prompt_and_short_pairs_mixed_in(scalar, tmp_path):
    lessons = save_rows(tmp_path / "lessons.jsonl", [LESSON, LESSON | {"answer": "word " * 3000}])
    turns = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in ("Good", "Bad")]
    short = save_rows(tmp_path / "short.jsonl", [{"chosen": turns[0], "rejected": turns[1]}] * 9)
    found, tokenizer = examples_of(scalar, "sft", sources=[str(lessons)], short=[str(short)])
    assert found.counts == {"examples": 4, "short": 2, "cut": 1}
    (plain,), (cut,), (pair,), _ = found.examples
    message = JudgeQuestion("pointwise", whole(""), [whole("")]).message("Why?", "So.")
    asked = tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
    assert (list(plain.prompt), tokenizer.decode(list(plain.target))) == (
        asked["input_ids"],
        "Yes.\n[Score: 9]<|im_end|>",
    )
    assert len(cut.prompt) + len(cut.target) <= 1024
    assert f"[Answer {tokenizer.decode(list(pair.target))[2]}]\nGood" in tokenizer.decode(list(pair.prompt))


@pytest.mark.parametrize(
    ("method", "row", "said"),
    [
        ("sft", LESSON | {"evaluation": True}, "evaluation set"),
        ("scalar", official_row(9, 1), "evaluation set"),
        ("scalar", official_row(9, 1, version=1, split="test"), "held-out split"),
        ("logo", LESSON | {"losers": []}, "judge vote"),
        ("sft", official_row(9, 1), "judge teach"),
    ],
)
def test_the_wrong_data_is_refused(scalar, tmp_path, method, row, said):
    with pytest.raises(InputError, match=said):
        examples_of(scalar, method, sources=[str(save_rows(tmp_path / "rows.jsonl", [row]))])


@pytest.mark.full
def test_each_method_writes_a_model_that_judges(scalar, tmp_path):
    def train(method, rows, start, *options, **how):
        data, out = save_rows(tmp_path / f"{method}.jsonl", rows), tmp_path / method
        flags = ("--method", method, "--model", start, "--steps", 8, "--set", "train.learning_rate=0.02", "--out", out)
        return command("judge", "train", data, "--preset", "cpu", *flags, *options, **how)

    train("sft", [LESSON] * 2, scalar / "base")
    train("logo", [LESSON] * 2, tmp_path / "sft")
    train("scalar", [official_row(9, 1, version=1, split="train")] * 2, scalar / "base")
    for method in EXAMPLES:
        first, *_, last = read_metrics(tmp_path / method)
        assert last.values["loss"] < first.values["loss"]
    assert "model-labelled" in (tmp_path / "logo/README.md").read_text()
    assert not judged(["So."], judge={"name": str(tmp_path / "logo"), "max_reply_tokens": 32}).failed
    row = official_row(9, 1)
    better, worse = judged(
        [row["chosen"], row["rejected"]], "Read this.\n\nWhy 4k (9, 1)?", judge={"name": str(tmp_path / "scalar")}
    ).scores
    assert better > worse
    assert "another `train.seed`" in train("sft", [LESSON] * 2, scalar / "base", "--seed", 1, code=2)["error"]
