"""The policy that ships, by real inference."""

import json
from pathlib import Path

import pytest

from ctxagent.models.adapters import STARTER
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_policy_config
from ctxagent.store.training import read_info
from ctxagent.training.recipe import load_recipe
from support.command import ctxagent

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_it_is_small_and_was_trained_by_the_presets_as_they_now_stand():
    assert (STARTER / "adapter_model.safetensors").is_file()
    assert sum(file.stat().st_size for file in STARTER.iterdir()) < 15e6
    served, warm = with_policy_config(Config(), STARTER), load_recipe("starter")
    from_warm_start = {"model": {"name": "build/warm-start", "actions": "tools"}, "agent": {"tries": warm.agent.tries}}
    recipe = load_recipe("cpu", None, from_warm_start)
    shipped, preset = read_info(STARTER).recipe, recipe.decisive_settings()
    for section in ("model", "agent", "train", "lora", "rollouts", "loss", "selection"):
        # A setting that is newer than the weights was in effect at its default.
        trained_with = type(getattr(recipe, section))().model_dump(mode="json") | shipped[section]
        assert preset[section] and {key: trained_with[key] for key in preset[section]} == preset[section]
    assert shipped["train"]["method"] == "contextrl"
    assert (served.agent, served.model.temperature) == (warm.agent, warm.model.temperature)


@pytest.mark.full
def test_the_demo_ends_proven(tmp_path):
    where = [EXAMPLES / "mastermind", EXAMPLES / "mastermind-issue.md", "--out", tmp_path]
    done = ctxagent("solve", *where, "--set", "model.seed=0", "--json")
    assert json.loads(done.stdout)["status"] == "proven"
