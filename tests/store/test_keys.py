"""Which key each server would be sent. No request is made."""

import os
import pickle

import pytest

from ctxagent.agent.judge.connect import own_model, with_judge
from ctxagent.common.text import url_secrets, without_credentials
from ctxagent.models.spec import model_of, parse_model_spec
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig
from ctxagent.store.keys import PROVIDERS
from ctxagent.training.recipe import load_recipe

A, B, OWN = "https://a.example/v1", "https://b.example/v1", "http://localhost:8000/v1"
OPENAI, GROQ = "https://api.openai.com/v1", "https://api.groq.com/openai/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
ANTHROPICS, OPENAIS = "sk-" + "ant-api03-canary", "sk-" + "proj-canary"
A_WITH_KEY = f'base_url = "{A}"\napi_key = "for-a"'


@pytest.fixture
def given(tmp_path, monkeypatch):
    """Set the `[model]` section of the user's own file, and their variables."""

    def given(saved="", **variables):
        for name in list(os.environ):
            if name.endswith("_API_KEY"):
                monkeypatch.delenv(name)
        (tmp_path / "config.toml").write_text(f"[model]\n{saved}")
        for name, value in {"CTXAGENT_HOME": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)

    return given


def model_at(url):
    return load_config(overrides={"model": {"base_url": url}}).model


@pytest.mark.parametrize(
    ("saved", "variables", "url", "sent"),
    [
        ("", {"OPENAI_API_KEY": "mine"}, OWN, "mine"),
        ("", {"OPENAI_API_KEY": "mine"}, B, "mine"),
        (A_WITH_KEY, {}, None, "for-a"),
        (A_WITH_KEY, {}, "https://A.example:443/other/", "for-a"),
        (A_WITH_KEY, {}, B, ""),
        (A_WITH_KEY, {}, "http://a.example/v1", ""),
        (A_WITH_KEY, {}, "https://a.example:8443/v1", ""),
        (A_WITH_KEY, {}, "https://a.example@b.example/v1", ""),
        (A_WITH_KEY, {"CTXAGENT_MODEL_BASE_URL": B}, None, ""),
        (A_WITH_KEY, {"OPENAI_API_KEY": "mine"}, B, "mine"),
        (A_WITH_KEY, {"CTXAGENT_MODEL_API_KEY": "newer"}, None, "newer"),
        (f'base_url = "{A}"', {"CTXAGENT_MODEL_API_KEY": "for-a"}, None, "for-a"),
        (f'base_url = "{A}"', {"CTXAGENT_MODEL_API_KEY": "for-a"}, B, ""),
        ('api_key = "general"', {"OPENAI_API_KEY": "other"}, B, "general"),
        ("", {"OPENAI_API_KEY": "for-a", "OPENAI_BASE_URL": A}, None, "for-a"),
        ("", {"OPENAI_API_KEY": "for-a", "OPENAI_BASE_URL": A}, B, ""),
        ("", {"OPENAI_API_KEY": "for-a", "OPENAI_BASE_URL": A}, OPENAI, ""),
        ('api_key = "general"', {"OPENAI_API_KEY": "other", "GROQ_API_KEY": "groqs"}, GROQ, "groqs"),
        (f'base_url = "{GROQ}"\napi_key = "named"', {"GROQ_API_KEY": "groqs"}, None, "named"),
        ("", {"GEMINI_API_KEY": "first", "GOOGLE_API_KEY": "second"}, GEMINI, "first"),
        ("", {"OPENROUTER_API_KEY": "routers"}, "https://openrouter.ai/api/v1", "routers"),
        ("", {"OPENROUTER_API_KEY": "routers"}, "https://openrouter.ai.example/api/v1", ""),
        ("", {"OPENAI_API_KEY": "gsk" + "_canary"}, GROQ, "gsk" + "_canary"),
        ("", {"OPENAI_API_KEY": OPENAIS}, OPENAI, OPENAIS),
        ("", {"OPENAI_API_KEY": OPENAIS}, OWN, OPENAIS),
        ("", {"OPENAI_API_KEY": OPENAIS}, GROQ, ""),
        ("", {"OPENAI_API_KEY": OPENAIS}, B, ""),
        ("", {"OPENAI_API_KEY": ANTHROPICS}, OWN, ""),
        ("", {"CTXAGENT_MODEL_API_KEY": ANTHROPICS, "CTXAGENT_MODEL_BASE_URL": B}, None, ANTHROPICS),
        ("", {"CTXAGENT_MODEL_API_KEY": ANTHROPICS, "CTXAGENT_MODEL_BASE_URL": OPENAI}, None, ""),
    ],
)
def test_the_main_servers_key(given, saved, variables, url, sent):
    given(saved, **variables)
    assert model_at(url).key == sent


def test_no_providers_variable_goes_to_a_stranger(given):
    given(**{name: "theirs" for provider in PROVIDERS[1:] for name in provider.variables})
    assert [model_at(url).key for url in (B, OWN, OPENAI, GROQ)] == ["", "", "", "theirs"]


@pytest.mark.parametrize(
    ("spec", "sent"),
    [
        ("m", "mine"),
        (f"m@{OWN}", "mine"),
        (f"m@{A}", "for-a"),
        (f"m@{B}", ""),
        (f"m@{OPENAI}", ""),
        (f"m@{GROQ}", "groqs"),
        (f"m@{B}#NAMED", "named"),
        (f"m@{GROQ}#ANTHROPIC_API_KEY", "groqs"),
        ("m@local", ""),
    ],
)
def test_the_probe_and_the_judge_choose_a_second_servers_key_alike(given, spec, sent):
    given(A_WITH_KEY, OPENAI_API_KEY="mine", GROQ_API_KEY="groqs", NAMED="named", ANTHROPIC_API_KEY=ANTHROPICS)
    config = pickle.loads(pickle.dumps(load_config(overrides={"model": {"base_url": OWN}})))  # As on a Ray worker.
    probed = model_of(spec, lambda own: config.model.model_copy(update=own))
    assert (probed.key, own_model(with_judge(config, spec)).key) == (sent, sent)


def test_a_judges_key_stays_with_its_url(given):
    given(f'[judge]\nbase_url = "{A}"\napi_key = "for-a"')
    assert own_model(load_config()).key == "for-a"
    elsewhere = own_model(load_config(overrides={"judge": {"base_url": B}}))
    assert not elsewhere.key and "was given for https://a.example" in elsewhere.key_advice


def test_a_remembered_server_is_not_sent_openais_variable(given):
    given(OPENAI_API_KEY="for-openai")
    model = load_config().model
    assert (model.key, model.at(OWN, "remembered").key, model.at(OPENAI).key) == ("", "", "for-openai")
    assert model.secrets == ["for-openai"]
    given('api_key = "teams"')
    assert load_config().model.at(OWN, "remembered").key == "teams"


def test_a_recipe_takes_the_users_key_for_its_own_server_alone(given):
    given(A_WITH_KEY)
    recipes = [load_recipe("smoke", None, {"model": {"base_url": url}}) for url in (A, B, None)]
    assert [recipe.model.key for recipe in recipes] == ["for-a", "", ""]


def test_settings_built_in_code_keep_their_key_with_their_url():
    model = ModelConfig(base_url=A, api_key="for-a")
    assert (model.at(f"{A}/").key, model.at(B).key) == ("for-a", "")


def test_a_models_name_may_hold_an_at_sign():
    assert parse_model_spec("@cf/llama@2024")[:2] == ("@cf/llama@2024", None)
    assert parse_model_spec("a@local-1@http://me:pw@host/v1")[:2] == ("a@local-1", "http://me:pw@host/v1")


@pytest.mark.parametrize(
    ("url", "shown", "secrets"),
    [
        (f"{A}?key=a%2Fb&api-version=2024-10-21", f"{A}?[redacted]", ["a%2Fb", "a/b"]),
        (f"{A}?token", f"{A}?[redacted]", ["token"]),
        ("https://me:p@ss@a.example/v1", A, ["p@ss"]),
        ("https://token@a.example/v1", A, ["token"]),
        (A, A, []),
    ],
)
def test_a_urls_credentials(url, shown, secrets):
    assert (without_credentials(url), without_credentials(shown), url_secrets(url)) == (shown, shown, secrets)


def test_a_stored_url_must_be_given_again_unless_the_settings_hold_it(given):
    given()
    with pytest.raises(InputError, match="Give it again with --base-url"):
        model_at(f"{A}?[redacted]")
    given(f'base_url = "{A}?key=canary"')
    assert model_at(f"{A}?[redacted]").base_url == f"{A}?key=canary"
