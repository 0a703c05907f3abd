import pytest

from ctxagent.store import InputError
from ctxagent.training.presets import preset_names
from ctxagent.training.recipe import load_recipe

ELSEWHERE = {"model": {"base_url": "http://127.0.0.1:9/v1"}, "launch": {"address": "127.0.0.1:9"}}


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads(name):
    assert load_recipe(name, None, ELSEWHERE if name == "cluster" else {}).model.name


def test_the_papers_preset_has_the_papers_batch_and_no_gate():
    recipe = load_recipe("paper")
    assert (recipe.rollouts_per_step, recipe.selection.pairs, recipe.rollouts.grounding_weight) == (64, 8, 0)
    assert (recipe.agent.evidence, recipe.agent.tools) == ("off", "bash")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"temperature": 0.6}}, "temperature 1"),
        ({"model": {"top_p": 0.8}}, "top-p 1"),
        ({"model": {"extra": {"top_k": 20}}}, "change what is sampled"),
        ({"launch": {"processes": 3}}, "must be a multiple"),
        ({"rollouts": {"ray": "auto"}}, "--base-url"),
        ({"launch": {"fsdp": True}}, "full fine-tune"),
        ({"launch": {"machines": 2}}, "launch.address"),
        ({"selection": {"wieght": 1}}, "Did you mean `selection.weight`"),
        ({"train": {"learning_rate": float("nan")}}, "train.learning_rate"),
    ],
)
def test_bad_settings_name_the_cure(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe("smoke", None, settings)


def test_a_file_lies_between_preset_and_options_and_the_users_endpoint_plays_no_part(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    (file := tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbf[train]\r\nsteps = 6\r\nseed = 3\r\n")
    recipe = load_recipe("smoke", file, {"train": {"seed": 4}})
    assert (recipe.train.steps, recipe.train.seed, recipe.lora.rank, recipe.model.base_url) == (6, 4, 8, None)


def test_a_servers_own_sampling_defaults_are_overridden():
    model = load_recipe("smoke").for_rollouts("policy").model
    assert (model.temperature, model.top_p, model.extra["top_k"], model.extra["repetition_penalty"]) == (1, 1, 0, 1)
