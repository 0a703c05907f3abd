"""Actions as text, for models that have no tool calls: `<action>{"tool": "bash", "command": "ls"}</action>`.

The arguments are JSON, so a file that holds the delimiters is only ever the inside of a string.
"""

import json
import re
from typing import Any, NamedTuple

from ctxagent.agent import prompts
from ctxagent.agent.history import History, image_left_out
from ctxagent.agent.tools.specs import ToolSpec, tool_specs
from ctxagent.common.records import updated
from ctxagent.models.chat import AssistantMessage, ChatMessage, UserMessage, arguments_of
from ctxagent.models.tool_calls import THINKING_END, THINKING_START, split_thinking
from ctxagent.store.trajectory import Image, Step, ToolCall, Turn

_OPENING = re.compile(r"<action>\s*(?:```\w*\s*)?(?=\{)|</think>")
_DECODER = json.JSONDecoder(strict=False)
_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
# Any text in which "<act" does not occur.
_THOUGHT = r"[^<]*(<([^<a][^<]*|a([^<c][^<]*|c([^<t][^<]*)?)?)?)*"


def conversation(history: History, sees_images: bool = False) -> tuple[str, list[ChatMessage]]:
    """Write a history as a system prompt and messages, for a model that is asked in token ids."""
    messages: list[ChatMessage] = [UserMessage(history.task_parts(sees_images))]
    for step in history.steps:
        messages += [said(step.turn), UserMessage(_replies_parts(step, sees_images))]
    return system_prompt(history), messages


def said(turn: Turn) -> AssistantMessage:
    """Write a turn of either form as text, with its thinking apart."""
    thinking, prose = thinking_and_prose(turn)
    if turn.form == "text":
        return AssistantMessage(turn.text[_read(turn.text).start :], tokens=turn.tokens, thinking=thinking)
    return AssistantMessage(turn_text(updated(turn, text=prose)), thinking=thinking)


def thinking_and_prose(turn: Turn) -> tuple[str, str]:
    """Return what a turn of either form thought, wherever its server put that, and what it said before it acted."""
    if turn.form == "text":
        start, end, _ = _read(turn.text)
        thinking = turn.text[:start].strip().removeprefix(THINKING_START).removesuffix(THINKING_END).strip()
        prose = turn.text[start:end]
    else:
        thinking, prose = split_thinking(turn.text)
    native = turn.native or {}
    blocks = [block.get("thinking") for block in native.get("content_blocks", ())]
    apart = [text for text in (native.get("reasoning_content") or native.get("reasoning"), *blocks) if text]
    return thinking or "\n\n".join(map(str, apart)).strip(), prose


def system_prompt(history: History) -> str:
    """Add a description of the actions to the system prompt, unless the model was trained on them."""
    if not history.examples:
        return history.system
    evidence = any("evidence" in tool.properties for tool in history.tools)
    values = {"tools": history.tools, "brief": history.brief, "evidence": evidence, "path": history.example_path}
    proof = any("proof" in tool.required for tool in history.tools)
    actions = prompts.render("actions", proof=proof, **values)
    return f"{history.system}\n\n{actions}"


class _Answer(NamedTuple):
    """The prose is the text from `start`, where the thinking is over, to `end`, where the action begins."""

    start: int
    end: int
    calls: list[ToolCall]


def parse_calls(text: str) -> list[ToolCall]:
    """Find the first action outside the model's thinking. Later ones would rest on replies that it only imagined."""
    return _read(text).calls


def _read(text: str) -> _Answer:
    calls: list[tuple[int, ToolCall]] = []
    position = start = 0
    while found := _OPENING.search(text, position):
        position = found.end()
        if found[0] == THINKING_END:
            if not start:
                calls, start = [], len(text) - len(text[position:].lstrip())
            continue
        try:
            fields, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            call = ToolCall(id="", name="", arguments=text[position:].partition("</action>")[0])
        else:
            call = ToolCall(id="", name=str(fields.pop("tool", "")), arguments=json.dumps(fields))
        calls.append((found.start(), call))
    return _Answer(start, calls[0][0], [calls[0][1]]) if calls else _Answer(start, len(text), [])


def is_still_thinking(text: str) -> bool:
    """Whether a text ends inside its thinking, so that an action in it was only considered."""
    return text.lstrip().startswith(THINKING_START) and THINKING_END not in text


def format_action(tool: str, arguments: dict[str, Any]) -> str:
    return f"<action>{json.dumps({'tool': tool, **arguments}, ensure_ascii=False)}</action>"


def canonical_action(call: ToolCall) -> str:
    """Write a call with its arguments in the order that the grammar demands."""
    arguments = arguments_of(call)
    order = next((list(tool.properties) for tool in tool_specs(evidence=True) if tool.name == call.name), [])
    return format_action(call.name, {name: arguments[name] for name in order if name in arguments})


def turn_text(turn: Turn) -> str:
    """Write a turn as text, even if it was made with tool calls."""
    if turn.form == "text":
        return turn.text
    return "\n".join([turn.text, *(format_action(call.name, arguments_of(call)) for call in turn.calls)]).strip()


def replies_text(step: Step) -> str:
    return "\n\n".join([*(reply.text for reply in step.replies), *filter(None, [step.note])])


def _replies_parts(step: Step, sees_images: bool) -> list[str | Image]:
    """Write a step's replies with each image after its own. Text that stands together is one string."""
    parts: list[str | Image] = []
    texts: list[str] = []
    for reply in step.replies:
        texts.append(reply.text)
        if reply.image and sees_images:
            parts, texts = [*parts, "\n\n".join(texts), reply.image], [""]
        elif reply.image:
            texts.append(image_left_out(reply.id))
    return [*parts, *filter(None, ["\n\n".join([*texts, *filter(None, [step.note])])])]


def turn_grammar(history: History, sees_images: bool = False) -> str:
    """Build the next turn's grammar. A small model must look before it may edit, and edit before it may submit."""
    used = {call.name for step in history.steps for call in step.turn.calls}
    changing = "edit" if any(tool.name == "edit" for tool in history.tools) else "bash"
    too_soon = {"edit": not used, "submit": changing not in used} if history.brief else {}
    tools = [tool for tool in history.tools if not too_soon.get(tool.name)]
    return grammar(tools, brief=history.brief, regions=sees_images and history.has_images)


def grammar(tools: list[ToolSpec], *, brief: bool, regions: bool = False) -> str:
    """Build a regular expression for a whole turn. A small model's is bounded, since it may never stop by itself."""
    string = f'"{_CHARACTER}{"{0,200}" if brief else "*"}"'
    reply_id = '"o[1-9][0-9]{0,3}"'
    citation = rf'\{{"source": ("issue"|{reply_id}), "quote": {string}\}}'
    if regions:
        source, corners = rf'("issue(\.[1-9][0-9]?)?"|{reply_id})', ", ".join(["(0|[1-9][0-9]{0,3})"] * 4)
        citation = rf'({citation}|\{{"source": {source}, "region": \[{corners}\]\}})'
    values = {
        "evidence": rf"\[{citation}\]" if brief else rf"\[({citation}(, {citation})*)?\]",
        "proof": reply_id,
        **dict.fromkeys(("start", "end", "timeout"), "[1-9][0-9]{0,6}"),
        "column": "[1-9][0-9]{0,7}",
        "replace_all": "(true|false)",
    }
    actions = []
    for tool in tools:
        fields = [(name, f', "{name}": {values.get(name, string)}') for name in tool.properties]
        actions.append(f'"{tool.name}"' + "".join(f if name in tool.required else f"({f})?" for name, f in fields))
    return rf'{"" if brief else _THOUGHT}<action>\{{"tool": ({"|".join(actions)})\}}</action>'
