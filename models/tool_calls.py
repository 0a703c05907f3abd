"""Tool calls as chat templates spell them, in the two forms that open models are trained on.

    json   <tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>
    xml    <tool_call><function=bash><parameter=command>ls</parameter></function></tool_call>

transformers and vLLM have parsers for both, but a client of a server imports neither.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ctxagent.models.chat import ChatTool, arguments_of
from ctxagent.store.trajectory import ToolCall

CallForm = Literal["json", "xml"]

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
XML_START = "<function="
THINKING_START, THINKING_END = "<think>", "</think>"

_OPENING = re.compile(r"(?:<tool_call>\s*)?<function=(?P<name>[\w.-]{1,64})>|<tool_call>\s*(?=\{)")
_PARAMETER = re.compile(r"\s*<parameter=([\w.-]{1,64})>\n?")
# A value may hold any tag, so it ends only where the form can go on. A model may forget the last closing tag.
_VALUE_END = re.compile(
    r"\n?</parameter>(?=\s*<parameter=[\w.-]{1,64}>)"
    r"|\n?(?:</parameter>\s*)?(?=</function>\s*(?:</tool_call>|<function=|<tool_call>|\Z))"
)
_FUNCTION_END = re.compile(r"\s*</function>")
_FENCED = re.compile(r"\s*(?:```\w*\s*)?(\{.*\})\s*(?:```\s*)?", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)


class Said(NamedTuple):
    """An answer in its parts. `prose` is what stands before the first call, and the calls have no ids."""

    prose: str
    calls: list[ToolCall]


def split_thinking(text: str) -> tuple[str, str]:
    """Return a model's thinking and the rest. Thinking that is never closed leaves no rest."""
    if not text.lstrip().startswith(THINKING_START):
        return "", text
    thinking, _, rest = text.lstrip().removeprefix(THINKING_START).partition(THINKING_END)
    return thinking.strip(), rest.lstrip()


def read_calls(text: str, tools: Sequence[ChatTool]) -> Said:
    """Read the calls that follow the thinking, in either form. One that is malformed or unfinished is the last."""
    calls: list[ToolCall] = []
    position = len(text) - len(split_thinking(text)[1])
    prose_end, start = len(text), position
    while found := _OPENING.search(text, position):
        call, position = _xml_call(text, found, tools) if found["name"] else _json_call(text, found.end())
        if call:
            prose_end = min(prose_end, found.start())
            calls.append(call)
    if not calls and (call := _bare_call(text[start:], tools)):
        return Said(text[:start].strip(), [call])
    return Said(text[:prose_end].strip(), calls)


def with_thinking_opened(text: str, tools: Sequence[ChatTool]) -> str:
    """Put back the tag that a template supplied in the prompt, so that no call is read out of the thinking."""
    if THINKING_END not in text or text.lstrip().startswith(THINKING_START):
        return text
    is_in_a_call = any(THINKING_END in call.arguments for call in read_calls(text, tools).calls)
    return text if is_in_a_call else THINKING_START + text


def call_body(call: ToolCall, form: CallForm) -> str:
    """Write what stands between a call's two tags, as the templates do."""
    arguments = arguments_of(call)
    if form == "json":
        return f"\n{json.dumps({'name': call.name, 'arguments': arguments}, ensure_ascii=False)}\n"
    values = {n: json.dumps(v, ensure_ascii=False) if isinstance(v, list | dict) else v for n, v in arguments.items()}
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"\n<function={call.name}>\n{parameters}</function>\n"


def _json_call(text: str, start: int) -> tuple[ToolCall, int]:
    try:
        fields, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):  # The reply to it says what is wrong with its JSON.
        return ToolCall(id="", name="", arguments=text[start:].partition(CALL_END)[0]), len(text)
    return _from_fields(fields), end


def _from_fields(fields: dict[str, Any]) -> ToolCall:
    arguments = fields.get("arguments", fields.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id="", name=str(fields.get("name") or ""), arguments=text)


def _bare_call(text: str, tools: Sequence[ChatTool]) -> ToolCall | None:
    """Read an answer that is nothing but a call's JSON, which is what some servers leave of it."""
    try:
        fields = _DECODER.decode(found[1]) if (found := _FENCED.fullmatch(text)) else {}
    except (ValueError, RecursionError):
        return None
    is_call = any(fields.get("name") == tool.name for tool in tools) and fields.keys() & {"arguments", "parameters"}
    return _from_fields(fields) if is_call else None


def _xml_call(text: str, opening: re.Match[str], tools: Sequence[ChatTool]) -> tuple[ToolCall | None, int]:
    schema: dict[str, Any] = next(
        (tool.schema.get("properties", {}) for tool in tools if tool.name == opening["name"]), {}
    )
    arguments, position = {}, opening.end()
    while parameter := _PARAMETER.match(text, position):
        if not (end := _VALUE_END.search(text, parameter.end())):
            return None, len(text)
        name, value, position = parameter[1], text[parameter.end() : end.start()], end.end()
        arguments[name] = value if schema.get(name, {}).get("type", "string") == "string" else _typed(value)
    if not (closing := _FUNCTION_END.match(text, position)):
        if CALL_START in opening[0] or text[opening.end() :].lstrip().startswith("<parameter"):
            return ToolCall(
                id="", name=opening["name"], arguments=XML_START + text[opening.start("name") :].partition(CALL_END)[0]
            ), len(text)
        return None, position  # Prose that mentions the tag.
    return ToolCall(id="", name=opening["name"], arguments=json.dumps(arguments)), closing.end()


def _typed(value: str) -> Any:
    """Templates write numbers and lists as JSON, but constants as Python does."""
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    except (ValueError, RecursionError):
        return value
