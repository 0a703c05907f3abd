"""The trainer on vision-language models, against the formulas written out on logits that come from pixels."""

import json
import os
import subprocess
import sys
from statistics import fmean, stdev

import pytest
import torch
import transformers

from ctxagent.models.local.loading import load_model, load_vision
from ctxagent.store.config import ModelConfig
from ctxagent.store.images import picture_of, read_picture
from ctxagent.store.training import read_metrics
from ctxagent.training.data.visual import with_images
from ctxagent.training.model import load_trainable, vision_of
from ctxagent.training.rl.methods import learn
from support import sharded_head, visual_learning
from support.learning import flat
from support.training import train
from support.vision_models import FAMILIES, random_vision_model, reference_logits, shown
from support.visual_learning import VisualFit, prepared, write_pairs


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: random_vision_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def is_language(name):
    return any(part in name for part in ("language_model", "text_model", "lm_head"))


def gradient_of(folder, loss):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return flat(
        torch.autograd.grad(loss(model), [each for name, each in model.named_parameters() if is_language(name)])
    )


def policy_loss(model, processor, rollouts, pictures=lambda rollout: list(map(picture_of, rollout.images))):
    terms = []
    for place, rollout in enumerate(rollouts):
        peers = [each.reward for each in rollouts[place - place % 2 :][:2]]
        advantage = (rollout.reward - fmean(peers)) / (stdev(peers) + 1e-4)
        logprobs = reference_logits(model, processor, rollout.ids, pictures(rollout)).log_softmax(-1)
        terms += [-advantage * logprobs[n - 1, token] for n, token in enumerate(rollout.ids) if rollout.loss_mask[n]]
    return torch.stack(terms).mean()


def last_logits(model, tokens, asked):
    ids = with_images(asked.ids, asked.files, tokens).ids
    return reference_logits(model, tokens.processor, ids, list(map(read_picture, asked.files)))[-1]


def selection_loss(model, tokens, questions):
    terms = []
    for asked in (questions.at(position, 0, both_orders=False) for position in range(3)):
        logits, wrong = last_logits(model, tokens, asked), "B" if asked.correct == "A" else "A"
        margin = logits[questions.letters[asked.correct]].max() - logits[questions.letters[wrong]].max()
        terms.append(-torch.sigmoid(margin.clamp(-5, 5)).log())
    return torch.stack(terms).mean()


def both_terms(folder, fit, rollouts, **changed):
    def loss(model):
        policy = policy_loss(model, fit.tokens.processor, rollouts, **changed)
        return policy + 0.3 * selection_loss(model, fit.tokens, fit.data.questions)

    return gradient_of(folder, loss)


def error(ours, expected):
    assert expected.norm() > 1e-3
    return (ours - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("family", "settings"),
    list(zip(FAMILIES, [{}, {"micro_batch": 4}, {"micro_batch": 2, "recompute": True}], strict=True)),
)
def test_the_gradient_is_the_papers_and_the_tower_stays(models, pairs, tmp_path, family, settings):
    """The images are of several sizes, and TRL shuffles the rollouts."""
    fit = VisualFit(
        models[family], pairs, tmp_path, train=settings, selection={"micro_batch": settings.get("micro_batch", 1)}
    )
    assert len({rollout.images for rollout in fit.rollouts}) == 2
    assert error(fit.gradients[0], both_terms(models[family], fit, fit.rollouts)) < 1e-4
    assert read_metrics(tmp_path)[0].values["sampling/sampling_logp_difference/max"] < 1e-4

    def mirrored(rollout):
        return [picture_of(image).rotate(180) for image in rollout.images]

    assert error(fit.gradients[0], both_terms(models[family], fit, fit.rollouts, pictures=mirrored)) > 0.05
    before = transformers.AutoModelForImageTextToText.from_pretrained(models[family]).state_dict()
    moved = {name for name, weight in fit.model.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved == set(filter(is_language, before)) != set(before)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_old_and_the_reference_policy_see_each_rows_own_image(models, pairs, tmp_path, rank):
    """Before the first update they are the policy itself. The first group has equal rewards, and is left out."""
    settings = {"train": {"steps": 2}, "rollouts": {"tasks": 4, "steps": 2}, "lora": {"rank": rank}}
    loss = {"kl": 0.1, "drop_equal_groups": True}
    VisualFit(models["qwen3_vl"], pairs, tmp_path, lambda number: number > 1 and number % 2, loss=loss, **settings)
    first, second = (step.values for step in read_metrics(tmp_path))
    assert first["kl"] < 1e-8 < 1e-4 < second["kl"]
    assert max(first["sampling/sampling_logp_difference/max"], second["sampling/sampling_logp_difference/max"]) < 1e-4


@pytest.mark.full
def test_two_processes_give_the_gradient_of_one(models, pairs, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*launcher, "-m", visual_learning.__name__, models["qwen3_vl"], pairs, tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    alone = VisualFit(models["qwen3_vl"], pairs, tmp_path / "alone")
    for rank in range(2):
        assert error(torch.load(tmp_path / f"gradients-{rank}.pt")[0], alone.gradients[0]) < 1e-4


def test_under_fsdp_a_process_has_a_tower_of_its_own(models, pairs, tmp_path, monkeypatch):
    recipe, start, _ = prepared(models["qwen3_vl"], pairs)
    model, image = load_trainable(start, recipe), shown(77)
    sharded = recipe.model_copy(update={"launch": recipe.launch.model_copy(update={"fsdp": True})})
    own, expected = vision_of(model, start, sharded), vision_of(model, start, recipe).tower.features(image)
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path))  # Without the features that were just stored.
    model.to("meta")
    assert torch.equal(own.tower.features(image), expected)
    assert own.positions(start.images.ids(image), [image]).size(0) == 3


def test_the_first_stage_of_da_sft_is_cross_entropy_on_the_letter(models, pairs, tmp_path):
    settings = {"train": {"method": "da-sft", "micro_batch": 2}, "selection": {"pairs": 4}}
    recipe, start, data = prepared(models["qwen2_5_vl"], pairs, **settings)
    learn(recipe, start, data, visual_learning.TrainingFolder(tmp_path))
    model, losses = transformers.AutoModelForImageTextToText.from_pretrained(models["qwen2_5_vl"]), []
    for asked in (data.questions.at(position, 0, both_orders=False) for position in range(4)):
        letter = start.tokenizer.convert_tokens_to_ids(asked.correct)
        losses.append(-last_logits(model, start.images, asked).log_softmax(-1)[letter].item())
    letters, rl = read_metrics(tmp_path)
    assert (letters.stage, rl.stage) == ("letters", "rl")
    assert letters.values["loss"] == pytest.approx(fmean(losses), abs=1e-3)


def test_sft_teaches_answers_that_only_the_image_tells(models, pairs, tmp_path):
    """All questions have the same words."""
    settings = {"train": {"method": "sft", "micro_batch": 4}, "sft": {"runs": 4, "epochs": 30}}
    recipe, start, data = prepared(models["qwen3_vl"], pairs, **settings)
    learn(recipe, start, data, visual_learning.TrainingFolder(tmp_path))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    said = [start.tokenizer.decode(last_logits(model, start.images, task).argmax()) for task in data.visual]
    assert said == [task.answers[0] for task in data.visual] == list("0123")


def test_da_rl_samples_letters_and_answers_with_their_images(models, pairs, tmp_path):
    settings = {"train": {"method": "da-rl"}, "selection": {"rl_share": 0.5}, "loss": {"drop_equal_groups": False}}
    learn(*prepared(models["idefics3"], pairs, **settings), visual_learning.TrainingFolder(tmp_path))
    (step,) = read_metrics(tmp_path)
    assert {"rollouts/right_letter", "rollouts/accuracy", "rollouts/format"} <= set(step.values)
    assert step.values["sampling/sampling_logp_difference/max"] < 1e-4
    replies = list(map(json.loads, (tmp_path / "rollouts/step-000000/replies-0.jsonl").read_text().splitlines()))
    assert len(replies) == 2 and replies[0]["image"] == replies[1]["image"]


@pytest.mark.full
def test_the_command_draws_its_data_and_writes_a_model_that_keeps_its_image_settings(models, tmp_path):
    options = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "image_seq_len": 4}
    settings = [f"model.extra.mm_processor_kwargs.{name}.longest_edge=16" for name in list(options)[:2]]
    settings += ["model.extra.mm_processor_kwargs.image_seq_len=4", "data.practice=4"]
    command = ["--preset", "cpu-vl", "--model", models["idefics3"], "--steps", 4, "--out", tmp_path]
    assert train(*command, *(word for each in settings for word in ("--set", each)))["counts"]["pairs"] == 4
    model, tokenizer = load_model(str(tmp_path))
    tokens = load_vision(str(tmp_path), model, tokenizer, ModelConfig()).tokens
    assert tokens.ids(shown(0)).count(tokens.token) == 4
    assert all("text_model" in name for name, _ in model.named_parameters() if "lora" in name) and model.peft_config
    assert "--mm-processor-kwargs" in (tmp_path / "README.md").read_text()


@pytest.mark.full
def test_under_fsdp_the_head_learns_from_every_process(models, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, sharded_head.__file__, models["qwen3_vl"], tmp_path]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = sharded_head.head_gradient(sharded_head.load(models["qwen3_vl"]), sharded_head.SEQUENCES)
    torch.testing.assert_close(torch.load(tmp_path / "gathered-0.pt"), expected)
    assert not torch.allclose(torch.load(tmp_path / "plain-0.pt"), expected, atol=1e-3), "the cure is needed no more"
