"""A person types the actions, and reads exactly what a model would."""

import asyncio
import shlex
import sys
import threading
from typing import Any

from ctxagent.agent import prompts
from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import PolicyQuit
from ctxagent.common.text import printable
from ctxagent.store.config import Prices
from ctxagent.store.trajectory import Turn


class ManualPolicy:
    kind = model = "manual"
    window: int | None = None
    prices: Prices | None = None
    sees_images = False
    backend = None

    def __init__(self) -> None:
        self._greeted = False

    async def act(self, history: History) -> Turn:
        proof = any("proof" in tool.properties for tool in history.tools)
        if not self._greeted:
            task = map(str, history.task_parts(self.sees_images))
            _say("\n\n".join([history.system, prompts.render("manual", proof=proof), *task]))
            self._greeted = True
        if history.steps:
            _say(text_form.replies_text(history.steps[-1]))
        text = await _read_action(proof=proof)
        return Turn(text=text, calls=text_form.parse_calls(text), form="text")


async def _read_action(*, proof: bool) -> str:
    """Read until one action is complete. Without a `proof`, all that follows `submit` is the summary."""
    evidence: list[dict[str, str]] = []
    while True:
        line = (await _read_line("> ")).strip()
        verb, _, rest = line.partition(" ")
        first, _, remainder = rest.strip().partition(" ")
        arguments: dict[str, Any]
        if line.startswith("{"):
            return f"<action>{line}</action>"
        if line.startswith("<action>"):
            return line
        if verb == "cite" and remainder:
            evidence.append({"source": first, "quote": remainder})
            continue
        if verb == "bash":
            arguments = {"command": rest or await _read_block("The command")}
        elif verb == "view" and (words := _split(rest)):
            arguments = dict(zip(("path", "start", "end", "column"), words, strict=False))
            arguments |= {key: int(value) for key, value in arguments.items() if key != "path" and value.isdecimal()}
        elif verb == "edit" and rest:
            old = await _read_block("The old text")
            new = await _read_block("The new text")
            arguments = {"path": rest.strip(), "old": old, "new": new if old else new + "\n"}
        elif verb == "submit":
            arguments = {"summary": remainder, "proof": first} if proof else {"summary": rest.strip()}
        elif verb == "quit":
            raise PolicyQuit
        else:
            if line:
                _say(prompts.render("manual", proof=proof))
            continue
        return text_form.format_action(verb, arguments | ({"evidence": evidence} if evidence else {}))


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []


async def _read_block(what: str) -> str:
    _say(f"{what}, then a line with only a dot:")
    lines = []
    while (line := await _read_line("")) != ".":
        lines.append(line)
    return "\n".join(lines)


async def _read_line(prompt: str) -> str:
    """Read in a daemon thread and unbuffered, so that Ctrl-C and a time limit need not wait for Enter."""
    print(prompt, end="", file=sys.stderr, flush=True)
    loop = asyncio.get_running_loop()
    read: asyncio.Future[bytes] = loop.create_future()

    def wait() -> None:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            line = stdin.readline()
        if not loop.is_closed():
            loop.call_soon_threadsafe(lambda: None if read.done() else read.set_result(line))

    threading.Thread(target=wait, daemon=True).start()
    if not (line := await read):
        raise PolicyQuit
    return line.decode("utf-8-sig", errors="replace").rstrip("\r\n")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
