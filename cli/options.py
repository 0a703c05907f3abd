"""The options that several commands share, and how options become settings."""

import contextlib
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from ctxagent.agent.issues.issue import MAX_ISSUE_BYTES, decode_issue, read_issue_file
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store.config import Config, EvidenceMode, JudgeMode
from ctxagent.store.config_sources import load_config, merge_settings, read_toml
from ctxagent.store.secrets import secrets_in_settings, users_redactor

# The panels of a command's help.
MODEL, SANDBOX, LIMITS, TASKS, OUTPUT = "Model", "Sandbox and environment", "Limits", "Tasks", "Output"


def option(metavar: str | None, help: str, panel: str | None = None, **details: Any) -> Any:
    """Declare an option that is named after its parameter. `details` are Typer's, such as `min` and `max`."""
    return Option(metavar=metavar, help=help, rich_help_panel=panel, **details)


def flag(name: str, help: str, panel: str | None = None) -> Any:
    """Declare an option that takes no value and has no `--no-` form."""
    return Option(name, help=help, rich_help_panel=panel)


BaseUrl = Annotated[
    str | None, option("URL", "An OpenAI-compatible endpoint. Its key is read from OPENAI_API_KEY.", MODEL)
]
Model = Annotated[
    str | None,
    option("NAME", "The model's name on the endpoint. With no endpoint, a Hugging Face name or a folder.", MODEL),
]
ModelOrManual = Annotated[str | None, option("NAME", "The model, or `manual` to type the actions yourself.", MODEL)]
Api = Annotated[
    Literal["auto", "chat", "responses", "vllm", "anthropic"] | None,
    option(None, "How to talk to the endpoint. By default it is detected.", MODEL),
]
Judge = Annotated[
    str | None, option("NAME", "The judge for --best-of: a model, a folder or `none`. By default --model.", MODEL)
]
Mode = Annotated[JudgeMode | None, option(None, "How the judge is asked. By default `auto`.", MODEL)]

Sandbox = Annotated[
    Literal["auto", "docker", "bubblewrap"] | None,
    option(None, "The kind of sandbox. `auto`, the default, is Docker if an engine answers.", SANDBOX),
]
Image = Annotated[str | None, option("NAME", "A Docker image that has the project's tools.", SANDBOX)]
Setup = Annotated[
    str | None,
    option("CMD", "The command that installs dependencies. It runs once, with network, and is cached.", SANDBOX),
]
Python = Annotated[str | None, option("3.X", "The Python version of the project's environment.", SANDBOX)]
Secrets = Annotated[
    list[str] | None, option("NAME", "Give this variable to the set-up command alone. Repeatable.", SANDBOX)
]
LetIn = Annotated[
    list[str] | None,
    option("PATTERN", "Let an untracked file that holds credentials into the sandbox. Repeatable.", SANDBOX),
]
Platform = Annotated[str | None, option("OS/ARCH", "The platform for Docker, such as linux/amd64.", SANDBOX)]

Kind = Annotated[
    Literal["fix", "change"] | None,
    option(
        None, "A `fix`, the default, needs a proof. A `change`, such as a refactor or docs, must only break nothing."
    ),
]
Evidence = Annotated[
    EvidenceMode | None,
    option(None, "What to do with a change that lacks good evidence: undo it (the default), record it, or not check."),
]
Tries = Annotated[
    int | None, option("N", "Start afresh until a proof holds, up to N times in all. By default 1.", LIMITS)
]
BestOf = Annotated[
    int | None, option("N", "Make N attempts at once. Their proofs, and then the judge, pick one.", LIMITS)
]
MaxSteps = Annotated[int | None, option("N", "Stop after N turns of the model. By default 150.", LIMITS)]
MaxTokens = Annotated[int | None, option("N", "Stop once input and output add up to N tokens.", LIMITS)]
MaxCost = Annotated[
    float | None, option("USD", "Stop once this much is spent. The model's prices must be known.", LIMITS)
]
MaxTime = Annotated[float | None, option("S", "Stop after S seconds, not counting set-up.", LIMITS)]
CommandTimeout = Annotated[
    float | None, option("S", "Kill a command of the model's after S seconds. By default 120.", LIMITS)
]

Tasks = Annotated[
    str,
    option(
        "FILE|DATASET",
        "A JSONL, JSON or Parquet file; one of verified, lite, multimodal, swe-gym and swe-smith; "
        "or OWNER/NAME:SPLIT on the Hugging Face Hub.",
        TASKS,
    ),
]
Instances = Annotated[list[str] | None, option("ID", "Take only this task. Repeatable.", TASKS)]
Filters = Annotated[
    list[str] | None,
    Option("--filter", metavar="GLOB", help="Take only the ids that match, as in `django__*`.", rich_help_panel=TASKS),
]
Split = Annotated[
    Literal["train", "dev", "test"] | None, option(None, "Take only this split of the tasks from `tasks make`.", TASKS)
]
Limit = Annotated[int | None, option("N", "Take only the first N tasks.", TASKS, min=1)]

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML file of settings.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, as in `--set sandbox.memory_mb=8192`. Repeatable."),
]
RunFolder = Annotated[Path | None, option("DIR", "The run's folder, for patch.diff and trajectory.jsonl.", OUTPUT)]
Json = Annotated[bool, flag("--json", "Print one JSON object, and nothing else.", OUTPUT)]

# `--set` does not read these as TOML, so that a value such as 3.10 stays as it was typed.
_TEXT_SETTINGS = (
    "model.name",
    "model.api_key",
    "judge.name",
    "judge.api_key",
    "environment.python",
    "environment.setup",
    "environment.image",
)


def read_config(file: Path | None, settings: list[str] | None, **sections: dict[str, Any]) -> Config:
    """Load the configuration, with `--set` and the named options in `sections` on top."""
    return load_config(file, overrides(settings, **sections))


def read_judge_config(file: Path | None, settings: list[str] | None, url: str | None, **judge: str | None) -> Config:
    """Load the configuration of a command whose --model and --base-url name the judge, whatever `[judge]` says."""
    config = read_config(file, settings, judge=judge, model={"base_url": url})
    if not url or url == config.judge.base_url:
        return config
    if config.judge.base_url:  # That server's key, model and request fields must not reach this one.
        return updated(
            config, judge=updated(config.judge, base_url=url, api_key=None, name=judge.get("name"), extra={})
        )
    return updated(config, judge=updated(config.judge, base_url=url))


def overrides(settings: list[str] | None, **sections: dict[str, Any]) -> dict[str, Any]:
    """Merge the `--set` settings and the named options in `sections`, which win. An option of None is not given."""
    merged: dict[str, Any] = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not equals or "." not in key:
            raise InputError("--set takes SECTION.KEY=VALUE, as in `--set agent.max_steps=50`.")
        value: Any = text
        if key not in _TEXT_SETTINGS:
            with contextlib.suppress(tomllib.TOMLDecodeError):  # Then it is a string without its quotes.
                value = tomllib.loads(f"value = {text}")["value"]
        for name in reversed(key.strip().split(".")):
            value = {name: value}
        merged = merge_settings(merged, value)
    return merge_settings(merged, sections)


def redactor_for_options(given: Mapping[str, Any]) -> Redactor:
    """Make a redactor for the user's secrets and those among any command's options. The command reports mistakes."""
    values = [
        *users_redactor().values,
        *secrets_in_settings([list(v) if isinstance(v, tuple) else v for v in given.values()]),
    ]
    values += (os.environ.get(name, "") for name in given.get("secret") or ())
    with contextlib.suppress(InputError):
        values += secrets_in_settings(overrides(given.get("settings")))
        if file := given.get("config_file"):
            values += secrets_in_settings(read_toml(Path(file).expanduser(), str(file)))
    return Redactor(values)


def message_text(argument: str) -> str:
    """Read the word that was given as MESSAGE as an issue's is read. A number is only text here."""
    source = issue_source(argument) if argument else ""
    return read_issue_file(source) if isinstance(source, Path) else argument if isinstance(source, int) else source


def issue_source(argument: str) -> str | Path | int:
    """Tell whether the word that was given as ISSUE is standard input, a number, a file or the text itself."""
    if argument == "-":
        return decode_issue(sys.stdin.buffer.read(MAX_ISSUE_BYTES + 1), "Standard input")
    if re.fullmatch(r"#?[0-9]{1,9}", argument) and not os.path.isfile(argument):
        return int(argument.lstrip("#"))
    # A mistyped file name must not be taken for the issue's text.
    names_a_file = re.fullmatch(r"(?!https?://)(\S+\.(md|txt|rst)|[.~]{0,2}/\S+)", argument)
    return Path(argument) if names_a_file or (os.path.exists(argument) and not os.path.isdir(argument)) else argument
