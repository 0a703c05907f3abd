"""Chat messages as a run. Most harnesses log these, and differ in how a turn holds its actions."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from ctxagent.evals.importing.record import Action, Format, Json, LoggedRun, LoggedStep

# This form escapes nothing, so a closing tag counts only where the next tag, or the end, follows it.
_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*?)(?:</function>\s*(?=<function=|\Z)|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w-]+)>(.*?)(?:</parameter>\s*(?=<parameter=|</function>|\Z)|\Z)", re.DOTALL)
_SHELL_BLOCK = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*\n((?:[^\n]*+\n(?!```))*+[^\n]*+)\n```")


def from_messages(format: Format, messages: Iterable[Json]) -> LoggedRun:
    run = LoggedRun(format, [])
    for message in messages:
        role, text = message["role"], text_of(message.get("content"))
        if role == "assistant":
            run.steps.append(step_of(message))
        elif run.steps:
            answer(run.steps[-1], with_exit_code(text, message), message.get("tool_call_id") or "")
        elif role in ("system", "developer"):
            run.system = joined(run.system, text)
        else:
            run.prompt = joined(run.prompt, text)
    return run


def step_of(message: Json) -> LoggedStep:
    text, reasoning = text_of(message.get("content")), text_of(message.get("reasoning_content"))
    if calls := message.get("tool_calls"):
        actions = [call_of(c["function"]["name"], c["function"].get("arguments"), c.get("id")) for c in calls]
        return LoggedStep(text, actions, reasoning=reasoning)
    if command := text_of(message.get("action")):  # SWE-agent has parsed it already.
        prose, actions = text_of(message.get("thought")), [Action("bash", {"command": command.strip()})]
    else:
        prose, actions = _written_actions(text)
    return LoggedStep(prose.strip(), actions, written=text if actions else "", reasoning=reasoning)


def call_of(tool: object, arguments: object, call_id: object) -> Action:
    """Make an action of a tool call. Arguments that are no JSON object are kept as they were written."""
    parsed = arguments or {}
    if isinstance(parsed, str):
        try:
            parsed = json.loads(parsed)
        except (ValueError, RecursionError):
            parsed = None
    return Action(text_of(tool), parsed if isinstance(parsed, dict) else {"malformed": arguments}, text_of(call_id))


def answer(step: LoggedStep, text: str, call_id: str = "") -> None:
    """Give `text` to the call that it names, or else to the first that has no reply yet."""
    waiting = [action for action in step.actions if action.output is None]
    if waiting:
        next((action for action in waiting if action.id == call_id), waiting[0]).output = text
    else:
        step.note = joined(step.note, text)


def with_exit_code(text: str, fields: object) -> str:
    """`text`, with the exit code that the log keeps beside it in `fields`, unless the text states it too."""
    code = _exit_code(fields)
    if code is None:
        return text
    stated = rf"\A\W*returncode\W+{code}\b|exit code {code}\W*\Z"
    return text if re.search(stated, text) else f"{text}\n[Command finished with exit code {code}]".lstrip("\n")


def text_of(content: Any) -> str:
    """Take the text of a message's content: a string, or a list of parts. Images are left out."""
    if isinstance(content, list):
        return "\n".join(filter(None, (text_of(p.get("text") if isinstance(p, dict) else p) for p in content)))
    return "" if content is None else str(content)


def joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def _exit_code(fields: object) -> int | None:
    """Find a logged exit code. -1 stands for none: the command is still running, or never started."""
    if not isinstance(fields, dict):
        return None
    own = (fields.get(name) for name in ("exit_code", "returncode", "return_code"))
    nested = (_exit_code(fields.get(name)) for name in ("extra", "extras", "metadata"))
    return next((code for code in chain(own, nested) if type(code) is int and code != -1), None)


def _written_actions(text: str) -> tuple[str, list[Action]]:
    if calls := list(_FUNCTION.finditer(text)):
        return text[: calls[0].start()], [Action(call[1], dict(_PARAMETER.findall(call[2]))) for call in calls]
    if blocks := list(_SHELL_BLOCK.finditer(text)):
        # mini-swe-agent runs nothing if there are several.
        if len(blocks) > 1:
            return text, []
        return text[: blocks[0].start()], [Action("bash", {"command": blocks[0][1].strip()})]
    # SWE-smith's `ticks` form ends each turn with a bare fence.
    prose, fence, command = text.rstrip().removesuffix("\n```").rpartition("```\n")
    if fence and text.rstrip().endswith("\n```"):
        return prose, [Action("bash", {"command": command.strip()})]
    return text, []
