"""The ready-made recipes, and the one way to load a recipe: for the policy, for a judge or for a night.

A preset is a TOML file. The policy's are in this folder, and the others in a `presets/` beside their own code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.store.config_sources import Settings, from_sources, load_config, read_toml, user_sources

POLICY_PRESETS = Path(__file__).parent
JUDGE_PRESETS = POLICY_PRESETS.parent / "judge" / "presets"
NIGHTLY_PRESETS = POLICY_PRESETS.parent / "nightly" / "presets"


def preset_names(folder: Path = POLICY_PRESETS) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def load_preset(
    kind: type[Settings], folder: Path, preset: str | None, file: Path | None, overrides: Mapping[str, Any]
) -> Settings:
    """Read a preset from `folder`, then the user's `file`, then `overrides`. A file can do without a preset.

    The user's general configuration gives only the sections that describe the machine, and the keys.
    """
    names = preset_names(folder)
    if preset not in names and (preset or not file):
        raise InputError(f"Give --preset one of {', '.join(names)}, or --config a recipe of your own.")
    files = [folder / f"{preset}.toml"] if preset else []
    if file:
        files.append(file)
    general = load_config().model_dump(include={"sandbox", "environment", "serve", "share"}, exclude_unset=True)
    sources = [(str(path), read_toml(path.expanduser(), str(path))) for path in files]
    return from_sources(kind, [("your configuration", general), *sources], overrides, keys_from=user_sources())
