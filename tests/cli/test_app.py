"""What all commands share: help, completion, what they import, and `--verbose`."""

import json
import re

import pytest
from typer.testing import CliRunner

from ctxagent.cli.app import GROUPS, JOBS, build_app
from ctxagent.common import log
from support.command import ctxagent

COMMANDS = [
    *(name for entries in JOBS.values() for name in entries),
    *(f"{group} {name}" for group, entries in GROUPS.items() for name in entries),
]


@pytest.fixture(autouse=True)
def quiet_log(monkeypatch):
    """`--verbose` lasts as long as the process, which these tests share."""
    monkeypatch.setattr(log._handler, "hide_on_terminal", None)


def imported_by(monkeypatch, *arguments):
    """Python's verbose mode names each module, however it came to be imported."""
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    done = ctxagent(*arguments)
    assert done.returncode == 0
    return set(re.findall(r"(?m)^import '([\w.]+)'", done.stderr))


def own(modules):
    return {name for name in modules if name.startswith("ctxagent.")}


def complete(monkeypatch, typed):
    monkeypatch.setenv("_CTXAGENT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"ctxagent {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))


def help_of(*words):
    done = CliRunner().invoke(build_app(), [*words, "--help"], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.mark.parametrize("typed", ["--help", "--version", "eval --help", "pairs -h"])
def test_a_list_of_commands_imports_none_of_them(typed, monkeypatch):
    modules = imported_by(monkeypatch, *typed.split())
    assert own(modules) == {"ctxagent.cli", "ctxagent.cli.app"}
    assert not modules & {"pydantic", "httpx", "asyncio"}


def test_completing_a_commands_name_imports_no_command(monkeypatch):
    complete(monkeypatch, "judge t")
    assert own(imported_by(monkeypatch)) == {"ctxagent.cli", "ctxagent.cli.app"}


def test_solve_imports_no_other_command_and_nothing_that_it_does_not_run(monkeypatch):
    modules = imported_by(monkeypatch, "solve", "--help")
    shared = {"app", "options", "output", "progress", "result", "run_summary", "running"}
    assert {name.split(".")[2] for name in modules if name.startswith("ctxagent.cli.")} == {"solve", *shared}
    assert not modules & {"ctxagent.evals", "ctxagent.training", "ctxagent.viewer", "torch"}


def test_help_is_grouped_by_job_with_solve_first():
    text = help_of()
    assert re.findall(r"╭─ (.+?) ─", text) == ["Options", *JOBS]
    assert re.search(r"│ ([a-z]+) +[A-Z]", text.partition(next(iter(JOBS)) + " ─")[2])[1] == "solve"
    assert "<bool>" not in text


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_loads_and_takes_verbose_and_shows_flags_without_a_type(command):
    text = help_of(*command.split())
    assert "--verbose" in text and "<bool>" not in text


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ve", ["verify"]),
        ("eval s", ["swebench"]),
        ("solve --sandbox b", ["bubblewrap"]),
        ("nightly --h", ["--hours", "--help"]),
    ],
)
def test_bash_completion(typed, offered, monkeypatch):
    complete(monkeypatch, typed)
    assert ctxagent().stdout.split() == offered


def test_a_mistyped_command_gets_a_suggestion_and_json_stays_json():
    done = ctxagent("eval", "swebnch", "--json")
    assert done.returncode == 2 and "Did you mean 'swebench'" in json.loads(done.stdout)["error"]


@pytest.mark.parametrize(
    "typed", ["--verbose policy show", "policy --verbose show", "policy show --verbose", "policy show"]
)
def test_verbose_is_accepted_in_every_place(typed):
    done = CliRunner().invoke(build_app(), typed.split())
    assert done.exit_code == 2
    assert ("The command failed" in done.stderr) == ("--verbose" in typed)


@pytest.mark.parametrize("source", ["--set", "--config", "--base-url", "--secret"])
def test_the_debug_log_hides_the_secrets_among_the_options(source, tmp_path, monkeypatch):
    secret = "plain" + "word" + "7351x"
    monkeypatch.setenv("COLOUR", secret)
    (tmp_path / "own.toml").write_text(f'[model]\napi_key = "{secret}"\n')
    value = {
        "--set": f"model.api_key={secret}",
        "--config": tmp_path / "own.toml",
        "--base-url": f"http://user:{secret}@127.0.0.1:9/v1",
        "--secret": "COLOUR",
    }[source]
    # The error quotes the folder's name, which stands for a secret that found its way into an exception.
    done = CliRunner().invoke(
        build_app(), ["solve", "--resume", str(tmp_path / secret), source, str(value), "--verbose"]
    )
    logged = done.stderr.rpartition("\nError: ")[0]
    assert "The command failed" in logged and "[redacted]" in logged and secret not in logged
