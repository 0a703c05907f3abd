"""Options that several commands share, and the settings that they stand for."""

import contextlib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from ctxagent.common.errors import InputError
from ctxagent.store.config import AgentConfig
from ctxagent.store.config_sources import merge_settings

MODEL, SANDBOX, LIMITS, OUTPUT = "Model", "Sandbox and environment", "Limits", "Output"
TASKS = "Tasks"

BaseUrl = Annotated[
    str | None,
    Option(
        metavar="URL", help="An OpenAI-compatible endpoint. Its key is read from OPENAI_API_KEY.", rich_help_panel=MODEL
    ),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The endpoint's model; without one, a Hugging Face name or folder.", rich_help_panel=MODEL
    ),
]
Judge = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Judges --best-of: a model, a folder or `none`. By default --model.", rich_help_panel=MODEL
    ),
]
Sandbox = Annotated[
    Literal["auto", "docker", "bubblewrap"] | None,
    Option(help="`auto`, the default, is Docker if an engine answers.", rich_help_panel=SANDBOX),
]
Image = Annotated[str | None, Option(help="A Docker image with the project's tools.", rich_help_panel=SANDBOX)]
Api = Annotated[
    Literal["auto", "chat", "vllm", "anthropic"] | None,
    Option(help="How to talk to the endpoint. Detected by default.", rich_help_panel=MODEL),
]
Setup = Annotated[
    str | None,
    Option(metavar="CMD", help="Installs dependencies: once, with network, cached.", rich_help_panel=SANDBOX),
]
Python = Annotated[str | None, Option(metavar="3.X", help="The Python version.", rich_help_panel=SANDBOX)]
Secrets = Annotated[
    list[str] | None, Option(metavar="NAME", help="Give this variable to set-up alone.", rich_help_panel=SANDBOX)
]
LetIn = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Let in an untracked file that holds credentials.", rich_help_panel=SANDBOX),
]
Platform = Annotated[str | None, Option(help="For Docker, as in linux/amd64.", rich_help_panel=SANDBOX)]
Evidence = Annotated[
    Literal["enforce", "warn", "off"] | None,
    Option(help="Undo a change without good evidence (the default), only record it, or check nothing."),
]
MaxSteps = Annotated[int | None, Option(metavar="N", help="150 by default.", rich_help_panel=LIMITS)]
Tries = Annotated[
    int | None, Option(metavar="N", help="Start afresh until a proof holds. 1 by default.", rich_help_panel=LIMITS)
]
BestOf = Annotated[
    int | None,
    Option(metavar="N", help="N attempts at once; their proofs, then the judge, pick one.", rich_help_panel=LIMITS),
]
MaxTokens = Annotated[int | None, Option(metavar="N", help="In and out, in all.", rich_help_panel=LIMITS)]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Needs prices.", rich_help_panel=LIMITS)]
MaxTime = Annotated[float | None, Option(metavar="S", help="Set-up aside.", rich_help_panel=LIMITS)]
CommandTimeout = Annotated[float | None, Option(metavar="S", help="120 by default.", rich_help_panel=LIMITS)]
Tasks = Annotated[
    str,
    Option(
        metavar="FILE|DATASET",
        help="JSONL, JSON or Parquet; verified, lite, multimodal, swe-gym, swe-smith; or OWNER/NAME:SPLIT on the Hub.",
        rich_help_panel=TASKS,
    ),
]
Instances = Annotated[list[str] | None, Option(metavar="ID", help="Only this task. Repeatable.", rich_help_panel=TASKS)]
Filters = Annotated[
    list[str] | None, Option("--filter", metavar="GLOB", help="Only ids like `django__*`.", rich_help_panel=TASKS)
]
Split = Annotated[
    Literal["train", "dev", "test"] | None, Option(help="Only this split of `tasks make`.", rich_help_panel=TASKS)
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Only the first N tasks.", rich_help_panel=TASKS)]
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML file of settings.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, as in `--set sandbox.memory_mb=8192`.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.", rich_help_panel=OUTPUT)]

_TEXT_SETTINGS = (
    "model.name",
    "model.api_key",
    "judge.name",
    "judge.api_key",
    "environment.python",
    "environment.setup",
    "environment.image",
)


_SETTING_OF = {
    "model": {"base_url": "base_url", "model": "name", "api": "api"},
    "judge": {"judge": "name"},
    "sandbox": {"sandbox": "kind", "platform": "platform", "let_in": "let_in"},
    "environment": {"image": "image", "setup": "setup", "python": "python", "secret": "secrets"},
    "agent": {name: name for name in AgentConfig.model_fields},
}


def run_overrides(arguments: dict[str, Any]) -> dict[str, Any]:
    """From a command's own arguments, as `locals()` gives them, whichever of the shared options it has."""
    sections = {
        section: {key: arguments.get(option) for option, key in keys.items()} for section, keys in _SETTING_OF.items()
    }
    return overrides(arguments["settings"], **sections)


def overrides(settings: list[str] | None, **sections: dict[str, Any]) -> dict[str, Any]:
    """A named flag wins over `--set`."""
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
