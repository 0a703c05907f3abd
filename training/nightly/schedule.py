"""A night's command as a systemd timer, a cron line or a Kubernetes CronJob."""

import json
import math
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Literal

from jinja2 import StrictUndefined, Template

from ctxagent.store.errors import InputError
from ctxagent.store.home import home

Kind = Literal["systemd", "cron", "kubernetes"]


def schedule(kind: Kind, at: str, arguments: list[str], hours: float, image: str) -> str:
    """`arguments` are those of `ctxagent nightly`."""
    if not (time := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", at.strip())):
        raise InputError("--at takes a time of day, as in `--at 01:30`.")
    command = [str(Path(sys.executable).with_name("ctxagent")), "nightly", *arguments]
    variables = {"CTXAGENT_HOME": str(home()), "PATH": os.environ.get("PATH", os.defpath)}
    if not all(word.isprintable() for word in (*command, *variables.values())):
        raise InputError("A schedule cannot hold a line break or a control character. Check the options and paths.")
    hour, minute = int(time[1]), int(time[2])
    assignments = [f"{name}={value}" for name, value in variables.items()]
    if kind == "cron":
        log = shlex.quote(str(home() / "nightly.log"))
        line = f"mkdir -p {shlex.quote(str(home()))} && {shlex.join(['env', *assignments, *command])} >>{log} 2>&1"
        return f"{minute} {hour} * * * " + line.replace("%", r"\%") + "\n"
    source = Path(__file__).with_name(f"{kind}.jinja").read_text()
    template: Template = Template(source, undefined=StrictUndefined, keep_trailing_newline=True)
    return template.render(
        hour=hour,
        minute=minute,
        # The night keeps its own budget. This only ends one that hangs.
        seconds=math.ceil(hours * 3600 + 3600),
        command=" ".join(_systemd_word(word).replace("$", "$$") for word in command),
        variables=" ".join(map(_systemd_word, assignments)),
        arguments=json.dumps(command[1:]),
        image=json.dumps(image),
    )


def _systemd_word(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/.:=@+-]+", word) else f'"{escaped}"'
