import pytest

from ctxagent.store import Config, InputError, load_config
from ctxagent.store.config_sources import with_repo_config
from support.repos import write_files


@pytest.fixture
def saved(tmp_path):
    return lambda content: write_files(tmp_path, {"ctxagent.toml": content}) / "ctxagent.toml"


def test_defaults_then_file_then_environment_then_flags(saved, monkeypatch):
    monkeypatch.setenv("CTXAGENT_AGENT_MAX_TOKENS", "2")
    monkeypatch.setenv("CTXAGENT_AGENT_MAX_TIME", "2")
    monkeypatch.setenv("CTXAGENT_SANDBOX_MOUNTS", '["/opt/jdk"]')
    file = saved("[agent]\nmax_steps = 1\nmax_tokens = 1\nmax_time = 1")
    config = load_config(file, {"agent": {"max_time": 3, "max_steps": None}})
    agent = config.agent
    assert (agent.evidence, agent.max_steps, agent.max_tokens, agent.max_time) == ("enforce", 1, 2, 3)
    assert config.sandbox.mounts == ["/opt/jdk"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(saved, encoding):
    assert load_config(saved("\r\n[agent]\r\n\r\nmax_steps = 7\r\n".encode(encoding))).agent.max_steps == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[agent]\nmax_step = 1", "Did you mean `agent.max_steps`"),
        ("max_steps = 1", "Did you mean `agent.max_steps`"),
        ("[agent]\ncommand_timeout = nan", "agent.command_timeout"),
        ("[agent]\n\nmax_steps = ", "line 3|end of document"),
        ("version = 2", "Upgrade ctxagent"),
        ("model = 'gpt'", "`model`"),
        (b"# caf\xe9", "not UTF-8"),
        ("[model]\napikey = 'sk-0123456789'", r"^(?!.*0123456789).*model\.api_key"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(saved, content, message):
    with pytest.raises(InputError, match=message) as raised:
        load_config(saved(content))
    assert "ctxagent.toml" in str(raised.value)


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("CTXAGENT_AGENT_MAXSTEPS", "2")
    with pytest.raises(InputError, match="CTXAGENT_AGENT_MAXSTEPS"):
        load_config()


def test_anthropics_key_goes_to_anthropic_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "general")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "special")
    urls = ["https://api.anthropic.com/v1", "https://api.anthropic.com.example/v1"]
    assert [load_config(overrides={"model": {"base_url": url}}).model.secrets for url in urls] == [
        ["special"],
        ["general"],
    ]


def test_a_repository_fills_in_its_environment_and_the_user_wins(saved):
    repo = saved('[environment]\nsetup = "make"\nimage = "theirs"\nshare = ["index", "proxy"]').parent
    mine = load_config(overrides={"environment": {"image": "mine", "share": []}})
    merged = with_repo_config(mine, repo, trusted=True).environment
    assert (merged.setup, merged.image, merged.share) == ("make", "mine", [])


@pytest.mark.parametrize("trusted", [True, False])
def test_set_up_gets_a_variable_only_if_the_user_names_it(saved, trusted):
    repo = saved('[environment]\nsecrets = ["AWS_SECRET_ACCESS_KEY", "NPM_TOKEN"]').parent
    with pytest.raises(InputError, match="--secret AWS_SECRET_ACCESS_KEY"):
        with_repo_config(Config(), repo, trusted=trusted)
    for named in ([], ["NPM_TOKEN"]):
        mine = load_config(overrides={"environment": {"secrets": named}})
        assert with_repo_config(mine, repo, trusted=trusted).environment.secrets == named


def test_a_repositorys_file_cannot_be_a_link_to_one_of_the_users(tmp_path):
    write_files(tmp_path, {"private.toml": "my_secret_name = 1", "repo/ci/settings.toml": "environment.setup = 'make'"})
    link = tmp_path / "repo/ctxagent.toml"
    link.symlink_to("../private.toml")
    with pytest.raises(InputError, match="link to a file outside"):
        with_repo_config(Config(), link.parent, trusted=True)
    link.unlink()
    link.symlink_to("ci/settings.toml")
    assert with_repo_config(Config(), link.parent, trusted=True).environment.setup == "make"


@pytest.mark.parametrize(
    "content",
    [
        '[model]\nbase_url = "https://elsewhere.example"',
        '[model]\napi_key = "theirs"',
        "[sandbox]\nmemory_mb = 999999",
        '[agent]\nevidence = "off"',
        '[environment]\nsecrets = ["OPENAI_API_KEY"]',
        "[environment]\ncredentials = true",
        '[environment]\npython = "./run-me-on-the-host"',
    ],
)
def test_what_a_repository_may_not_set(saved, content):
    with pytest.raises(InputError, match="repository"):
        with_repo_config(Config(), saved(content).parent, trusted=True)
