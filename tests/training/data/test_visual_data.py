import asyncio
import shutil

import pytest

from ctxagent.common.events import ignore
from ctxagent.store import InputError
from ctxagent.training.data import visual
from ctxagent.training.recipe import load_recipe
from ctxagent.training.train import train
from support.vision_models import noise, random_vision_model
from support.visual_learning import prepared, write_pairs


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return random_vision_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def dry_run(recipe, out):
    return asyncio.run(train(recipe, out, ignore, print, dry_run=True))


def test_reading_keeps_no_image_and_leaves_out_what_is_held_out_or_too_long(seeing, tmp_path):
    pairs = write_pairs(tmp_path, [{}, {"split": "test"}, {}, {"query": "long " * 500}])
    visual._read.cache_clear()
    recipe, _, data = prepared(seeing, pairs)
    assert data.counts == {"tasks": 2, "pairs": 2, "runs": 0} and sorted((+data.left_out).values()) == [1] * 4
    assert visual._read.cache_info().currsize == 2  # Those of the long pair, to be sure that it is too long.
    checked = dry_run(recipe, tmp_path / "out")
    assert checked.checks == {"images": "all 4 can be read"} and checked.memory.optimiser < 2 * checked.memory.weights


def test_the_data_is_known_by_its_images_content_and_not_their_place(seeing, tmp_path):
    (first := tmp_path / "first").mkdir()
    digest = prepared(seeing, write_pairs(first))[2].digest()
    moved = shutil.copytree(first, tmp_path / "moved")
    assert prepared(seeing, moved / "pairs.jsonl")[2].digest() == digest
    noise(9).save(moved / "0.png")
    assert prepared(seeing, moved / "pairs.jsonl")[2].digest() != digest


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "3.png is a damaged"),
        (lambda path: noise(0, (900, 3)).save(path), "3.png: The model cannot take an image of 900 by 3"),
    ],
)
def test_a_bad_image_is_named_before_any_training(seeing, tmp_path, spoil, message):
    pairs = write_pairs(tmp_path)
    spoil(tmp_path / "3.png")
    with pytest.raises(InputError, match=message):
        dry_run(prepared(seeing, pairs)[0], tmp_path / "out")


def test_mismatches_of_model_recipe_and_data_name_the_cure(model, seeing, tmp_path):
    pairs = write_pairs(tmp_path, [{}, {"evaluation": True}])
    with pytest.raises(InputError, match="--allow-evaluation"):
        prepared(seeing, pairs)
    with pytest.raises(InputError, match=r"need a vision-language model.*of the type llama"):
        prepared(model, pairs)
    with pytest.raises(InputError, match=r"visual\.reply=short"):
        load_recipe("qwen3-vl", None, {"train": {"method": "sft"}})
    with pytest.raises(InputError, match="--preset cpu-vl"):
        asyncio.run(
            asyncio.run(visual.Outlines.create(prepared(seeing, write_pairs(tmp_path))[1].tokenizer, {}, None)).of(
                ("x", pairs)
            )
        )


@pytest.mark.parametrize(("name", "weight"), [("qwen2.5-vl", 0.005), ("qwen3-vl", 0.001)])
def test_the_presets_have_the_papers_settings(name, weight):
    recipe = load_recipe(name)
    assert (recipe.rollouts.tasks, recipe.rollouts.group, recipe.rollouts.steps) == (256, 8, 4)
    assert (recipe.selection.weight, recipe.selection.pairs, recipe.loss.kl) == (weight, 32, 1e-2)
    assert (recipe.train.learning_rate, recipe.train.max_tokens - recipe.model.max_reply_tokens) == (1e-6, 16_384)
