"""Options that several commands share, and the settings that they stand for."""

import contextlib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from ctxagent.store.config_sources import merge_settings
from ctxagent.store.errors import InputError

MODEL, SANDBOX, LIMITS, OUTPUT = "Model", "Sandbox and environment", "Limits", "Output"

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
Sandbox = Annotated[
    Literal["auto", "docker", "bubblewrap"] | None,
    Option(help="`auto`, the default, is Docker if an engine answers.", rich_help_panel=SANDBOX),
]
Image = Annotated[str | None, Option(help="A Docker image with the project's tools.", rich_help_panel=SANDBOX)]
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML file of settings.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, as in `--set sandbox.memory_mb=8192`.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.", rich_help_panel=OUTPUT)]

_TEXT_SETTINGS = ("model.name", "model.api_key", "environment.python", "environment.setup", "environment.image")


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
