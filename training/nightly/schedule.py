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

from ctxagent.common.errors import InputError
from ctxagent.common.home import home
from ctxagent.sandbox.checkout import is_url
from ctxagent.training.nightly.settings import NightSettings

Kind = Literal["systemd", "cron", "kubernetes"]

_PASSED_ON = re.compile(r"CTXAGENT_|(DOCKER_HOST|HF_HOME)$")


def schedule(kind: Kind, at: str, arguments: list[str], settings: NightSettings, image: str) -> str:
    """Write a schedule that runs `ctxagent nightly` with these `arguments` every day."""
    if not (time := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", at.strip())):
        raise InputError("--at takes a time of day, as in `--at 01:30`.")
    command = [str(Path(sys.executable).with_name("ctxagent")), "nightly", *arguments]
    variables = {name: value for name, value in os.environ.items() if _PASSED_ON.match(name) and not _is_secret(name)}
    variables |= {"CTXAGENT_HOME": str(home()), "PATH": os.environ.get("PATH", os.defpath)}
    _check(kind, [*command, *variables.values(), os.getcwd()], settings)
    hour, minute = int(time[1]), int(time[2])
    assignments = [f"{name}={value}" for name, value in variables.items()]
    if kind == "cron":
        secrets, log = "~/.config/ctxagent-nightly.env", shlex.quote(str(home() / "nightly.log"))
        line = f"set -a; [ ! -f {secrets} ] || . {secrets}; mkdir -p {shlex.quote(str(home()))}; "
        line += f"(cd {shlex.quote(os.getcwd())} && {shlex.join(['env', *assignments, *command])}) >>{log} 2>&1"
        return f"{minute} {hour} * * * " + line.replace("%", r"\%") + "\n"
    source = Path(__file__).with_name(f"{kind}.jinja").read_text(encoding="utf-8")
    template: Template = Template(source, undefined=StrictUndefined, keep_trailing_newline=True)
    return template.render(
        hour=hour,
        minute=minute,
        # The night keeps its own budget. This only ends one that hangs.
        seconds=math.ceil(settings.nightly.hours * 3600 + 3600),
        command=" ".join(_systemd_word(word).replace("$", "$$") for word in command),
        folder=os.getcwd().replace("%", "%%"),
        variables=" ".join(map(_systemd_word, assignments)),
        arguments=json.dumps(command[1:]),
        image=json.dumps(image),
    )


def _check(kind: Kind, words: list[str], settings: NightSettings) -> None:
    if not all(word.isprintable() for word in words):
        raise InputError("A schedule cannot hold a line break or a control character. Check the options and paths.")
    if any(
        re.search(r"://[^/\s]*:[^/\s]*@|https?://([^/\s]*@|\S*\?)", w) or _is_secret(w.rpartition("=")[0])
        for w in words
    ):
        raise InputError("A schedule is no place for a secret. Put it in ~/.config/ctxagent-nightly.env, or --config.")
    if kind == "kubernetes" and not (settings.model.base_url and all(map(is_url, settings.nightly.repos))):
        raise InputError("A pod sees neither your folders nor your server. Give each --repo as a URL, and --base-url.")


def _is_secret(name: str) -> bool:
    return name.lower().endswith(("api_key", "webhook"))


def _systemd_word(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/.:=@+-]+", word) else f'"{escaped}"'
