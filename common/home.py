"""The state folder."""

import os
from pathlib import Path

import platformdirs

from ctxagent.common.files import make_private_folder


def home() -> Path:
    chosen = os.environ.get("CTXAGENT_HOME")
    return Path(chosen).expanduser().resolve() if chosen else platformdirs.user_data_path("ctxagent")


def state_dir(*parts: str) -> Path:
    """A folder under the state folder, made on first use. It holds copies of private code, so it is private."""
    return make_private_folder(home().joinpath(*parts))
