"""The policy that ships, by real inference."""

import json
from pathlib import Path

import pytest

from ctxagent.models.adapters import STARTER
from ctxagent.store.training import read_info
from ctxagent.training.recipe import load_recipe
from support.command import ctxagent

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_it_is_small_and_was_trained_by_the_preset_as_it_now_stands():
    assert sum(file.stat().st_size for file in STARTER.iterdir()) < 15e6
    shipped, preset = read_info(STARTER).recipe, load_recipe("starter").decisive_settings()
    for section in ("model", "agent", "train", "lora", "sft"):
        assert {key: shipped[section].get(key, value) for key, value in preset[section].items()} == preset[section]


@pytest.mark.full
def test_the_demo_ends_proven(tmp_path):
    where = [EXAMPLES / "temperature", EXAMPLES / "temperature-issue.md", "--out", tmp_path]
    done = ctxagent("solve", *where, "--set", "model.seed=0", "--json")
    assert json.loads(done.stdout)["status"] == "proven"
