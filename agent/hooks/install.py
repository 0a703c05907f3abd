"""Adding the hook to an agent's settings and taking it out again. Everything else in the file stays as it is."""

import json
import os
import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ctxagent.agent.hooks.agents import HookedAgent
from ctxagent.agent.hooks.json_text import Keys, appended, removed, without_comments
from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.common.text import decode_saved_text

MAX_SETTINGS_BYTES = 4 << 20

_PROMPT_SECONDS = 60
_SECONDS_TO_CLEAN_UP = 60
_OUR_COMMAND = re.compile(r"""\bctxagent['"]? hook run\b""")
_DID_NOT_RUN = "ctxagent did not run, so nothing was checked. Install it again, or remove its hook."


def install_hook(agent: HookedAgent, file: Path, command: Sequence[str], timeout: int) -> bool:
    """Have the agent run `command` at each prompt and stop, in place of an earlier hook. False if it did so already."""
    # An agent takes some exit codes for a refusal, so a ctxagent that is gone or broken would hold it for ever.
    line = f"{shlex.join(command)} || echo {shlex.quote(json.dumps({'systemMessage': _DID_NOT_RUN}))}"
    limits = {agent.prompt_event: _PROMPT_SECONDS, agent.stop_event: timeout + _SECONDS_TO_CLEAN_UP}
    wanted = {
        event: {"type": "command", "command": line, "timeout": seconds * agent.timeout_units_a_second}
        for event, seconds in limits.items()
    }
    text = _read(agent, file)
    if {keys[1]: _at(text, keys) for keys in _our_entries(text)} == wanted:
        return False
    text = _without_our_entries(text)
    for event, entry in wanted.items():
        if "hooks" not in _at(text, []):
            text = appended(text, [], {}, "hooks")
        if event not in _at(text, ["hooks"]):
            text = appended(text, ["hooks"], [], event)
        text = appended(text, ["hooks", event], {"hooks": [entry]})
    _write(file, text)
    return True


def uninstall_hook(agent: HookedAgent, file: Path) -> bool:
    """Take the hook out, and delete a file that held nothing else. False if it was not there."""
    text = _read(agent, file)
    if (rest := _without_our_entries(text)) == text:
        return False
    if rest.strip() == "{}" and not file.is_symlink():
        file.unlink()
    else:
        _write(file, rest)
    return True


def has_hook(agent: HookedAgent, file: Path) -> bool:
    return any(_our_entries(_read(agent, file)))


def disabling_setting(agent: HookedAgent, file: Path) -> str | None:
    """The setting in `file` that turns all hooks off, if there is one."""
    match _at(_read(agent, file), []):
        case {"disableAllHooks": True}:
            return "disableAllHooks"
        case {"hooksConfig": {"enabled": False}}:
            return "hooksConfig.enabled"
    return None


def _read(agent: HookedAgent, file: Path) -> str:
    if not file.exists():
        return "{}\n"
    if not file.is_file() or file.stat().st_size > MAX_SETTINGS_BYTES:
        raise InputError(f"{file} is not a file of settings of up to {MAX_SETTINGS_BYTES >> 20} MB. Move it away.")
    text = decode_saved_text(file.read_bytes(), str(file))
    if not (bare := without_comments(text) if agent.allows_comments else text).strip():
        return f"{text.rstrip()}\n{{}}\n".lstrip()
    cure = "Nothing was changed. Correct it, and run this again."
    try:
        settings = json.loads(bare)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). {cure}") from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    events = agent.prompt_event, agent.stop_event
    if not isinstance(hooks, dict) or not all(isinstance(hooks.get(event, []), list) for event in events):
        raise InputError(f"{file} must hold an object, whose `hooks` has a list for each event. {cure}")
    return text


def _write(file: Path, text: str) -> None:
    target = file.resolve()  # People keep their settings in a repository, and link to them.
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        write_atomically(target, text.encode(), durable=True)
        return
    if not os.access(target, os.W_OK):
        raise InputError(f"{target} is read-only. Nothing was changed. Make it writable, and run this again.")
    mode, line_end = stat.S_IMODE(target.stat().st_mode), "\r\n" if b"\r\n" in target.read_bytes() else "\n"
    write_atomically(target, text.replace("\n", line_end).encode(), durable=True)
    target.chmod(mode)


def _at(text: str, keys: Keys) -> Any:
    value = json.loads(without_comments(text))
    for key in keys:
        value = value[key]
    return value


def _our_entries(text: str) -> Iterator[Keys]:
    for event, groups in _at(text, []).get("hooks", {}).items():
        for number, group in enumerate(groups if isinstance(groups, list) else []):
            entries = group.get("hooks") if isinstance(group, dict) else None
            for index, entry in enumerate(entries if isinstance(entries, list) else []):
                if isinstance(entry, dict) and _OUR_COMMAND.search(str(entry.get("command"))):
                    yield "hooks", event, number, "hooks", index


def _without_our_entries(text: str) -> str:
    """Remove each entry, with the lists and objects around it that hold nothing else."""
    while keys := next(_our_entries(text), None):
        while len(keys) > 1 and (isinstance(keys[-2], int) or len(_at(text, keys[:-1])) == 1):
            keys = keys[:-1]
        text = removed(text, keys)
    return text
