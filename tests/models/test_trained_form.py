"""A policy carries its form of actions, to `solve`, to a client of its server, and to further training."""

import asyncio

import pytest

from ctxagent.common.errors import InputError
from ctxagent.common.events import ignore
from ctxagent.models.connect import open_model, route
from ctxagent.models.trained import with_trained_settings
from ctxagent.store import load_config
from ctxagent.store.config_sources import POLICY_CONFIG, policy_toml
from ctxagent.store.registry import Registry
from ctxagent.store.training import TrainingInfo
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.recipe import load_recipe
from ctxagent.training.starting_model import starting_model
from ctxagent.training.train import with_settled_form
from support.models import GRANITE, TINY_MODEL
from support.nights import store, write_adapter
from support.servers import ModelServer

FILES = {
    "text": "version = 1\n",  # As the first release wrote it.
    "tools": policy_toml({"model": {"actions": "tools"}}),
    "auto": policy_toml({}),
}


def adapter(folder, form, base="base"):
    (write_adapter(folder, base=base) / POLICY_CONFIG).write_text(FILES[form])
    return folder


def form_of_a_client(**listed):
    async def connect(url):
        async with open_model(load_config(overrides={"model": {"base_url": url}}), ignore) as model:
            return model.config.actions

    with ModelServer([], models=[listed]) as server:
        return asyncio.run(connect(server.url))


@pytest.mark.parametrize("form", FILES)
def test_solve_and_clients_learn_the_form(form, tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    folder = adapter(tmp_path / "policy", form)
    assert with_trained_settings(load_config(overrides={"model": {"name": str(folder)}})).model.actions == form
    assert load_config(folder / POLICY_CONFIG).model.actions == form
    assert form_of_a_client(id="policy", owned_by="vllm", root=str(folder)) == form
    assert form_of_a_client(id=Registry().promote(store(folder, "start"), "promote", None).served_name) == form


def test_training_takes_the_models_own_form_unless_it_goes_on_from_text(tmp_path):
    def form(model, out=tmp_path / "new"):
        recipe = load_recipe("smoke", None, {"model": {"name": str(model)}})
        return asyncio.run(with_settled_form(recipe, starting_model(recipe), TrainingFolder(out))).model.actions

    assert [form(GRANITE), form(TINY_MODEL), form(adapter(tmp_path / "old", "text", GRANITE))] == [
        "tools",
        "text",
        "text",
    ]
    (out := tmp_path / "earlier").mkdir()
    stored = load_recipe("smoke", None, {"model": {"name": GRANITE}}).decisive_settings()
    TrainingFolder(out).save(TrainingInfo(ctxagent="0.1.0", recipe=stored, data="", counts={}, finished=True))
    assert form(GRANITE, out) == "text"


def test_a_version_or_a_mistyped_folder_as_the_model_is_not_looked_for_on_the_hub(tmp_path):
    version = store(adapter(tmp_path / "adapter", "tools"), "start")
    folder = Registry().folder(version)
    for name, cure in ((version, f"--model {folder}"), ("./adaptor", "no model folder"), ("~/no", "no model folder")):
        with pytest.raises(InputError, match=cure):
            route(load_config(overrides={"model": {"name": name}}).model)
    assert route(load_config(overrides={"model": {"name": str(folder)}}).model) in ("cpu", "gpu")
