"""Turning a call as the model wrote it into a typed action. Slips whose meaning is plain are accepted."""

import ast
import contextlib
import json
import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from ctxagent.agent.tools.specs import EXTRA_ARGUMENTS
from ctxagent.common.text import encodable, shortened
from ctxagent.models.tool_calls import XML_START
from ctxagent.sandbox.workspace import MAX_COMMAND_BYTES
from ctxagent.store.trajectory import Citation, ToolCall

MAX_CITATIONS = 20


class ToolError(Exception):
    """A call that cannot be carried out. The message is the reply."""


def _reply_id(value: Any) -> str:
    """`[o3]`, `O3` and `3` all mean `o3`."""
    text = str(value or "").strip().strip("[]").lower()
    return f"o{text}" if text.isdigit() else encodable(text)


def _citation_list(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        try:
            value = json.loads(value, strict=False)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
    return [value] if isinstance(value, dict) else value or []


def _with_literals_read(arguments: dict[str, Any]) -> dict[str, Any]:
    """Read `evidence` that was written as Python writes a list."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(text := arguments.get("evidence"), str) and re.match(r"\s*\[?\s*\{\s*'", text):
            return arguments | {"evidence": ast.literal_eval(text.strip())}
    return arguments


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    if len(text.encode()) > MAX_COMMAND_BYTES:
        raise ValueError(f"it is over {MAX_COMMAND_BYTES:,} bytes; write a long file with `edit`")
    return text


Text = Annotated[str, BeforeValidator(lambda value: encodable(value) if isinstance(value, str) else value)]
ShellWord = Annotated[Text, Field(min_length=1), AfterValidator(_passable)]
ReplyId = Annotated[str, BeforeValidator(_reply_id)]


class _Cited(BaseModel):
    source: ReplyId
    quote: Text | None = None
    region: Annotated[
        tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None, BeforeValidator(lambda value: value or None)
    ] = None


class _WithEvidence(BaseModel):
    evidence: Annotated[list[_Cited], Field(max_length=MAX_CITATIONS), BeforeValidator(_citation_list)] = []

    @property
    def citations(self) -> list[Citation]:
        return [Citation(**dict(cited)) for cited in self.evidence]


class Bash(_WithEvidence):
    command: ShellWord
    timeout: Annotated[Annotated[FiniteFloat, Field(gt=0)] | None, BeforeValidator(lambda value: value or None)] = None


class View(BaseModel):
    path: ShellWord
    start: int | None = None
    end: int | None = None
    column: int | None = None


class Edit(_WithEvidence):
    path: ShellWord
    old: Text
    new: Text
    replace_all: Annotated[bool, BeforeValidator(lambda value: value or False)] = False


class Submit(BaseModel):
    summary: Text = ""
    proof: ReplyId = ""


Action = Bash | View | Edit | Submit

_ACTIONS: dict[str, type[Action]] = {"bash": Bash, "view": View, "edit": Edit, "submit": Submit}


def parse_action(call: ToolCall, offered: Collection[str] = tuple(_ACTIONS), *, basic: bool = False) -> Action:
    """Read a call, or raise ToolError with what is wrong. `basic` reads it as the release that wrote format 1 did."""
    unknown = EXTRA_ARGUMENTS if basic else ()
    tools = f"The tools are {', '.join(offered)}."
    if call.name and call.name not in offered:
        raise ToolError(f"There is no tool called `{shortened(call.name, 60)}`. {tools}")
    if call.arguments.startswith(XML_START) and not basic:
        form = "<parameter=NAME>VALUE</parameter>"
        raise ToolError(f"The call is malformed, so nothing ran. Write each argument as {form}, then </function>.")
    try:
        arguments = json.loads(call.arguments or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The call is not valid JSON ({error}), so nothing ran. Send it again.") from None
    if not call.name:
        raise ToolError(f'The action has no "tool". {tools}')
    if isinstance(arguments, dict):
        arguments = {name: value for name, value in arguments.items() if name not in unknown}
        arguments = arguments if basic else _with_literals_read(arguments)
    try:
        return _ACTIONS[call.name].model_validate(arguments)
    except ValidationError as error:
        problems = [f"`{'.'.join(map(str, e['loc'])) or 'arguments'}`: {e['msg']}" for e in error.errors()[:4]]
        accepted = ", ".join(
            sorted((name for name in _ACTIONS[call.name].model_fields if name not in unknown), key="evidence".__eq__)
        )
        raise ToolError(f"Nothing ran. {'; '.join(problems)}. `{call.name}` takes {accepted}.") from None


def own_words(call: ToolCall) -> str:
    """The text that a call could put into a later reply."""
    for basic in (True, False):
        with contextlib.suppress(ToolError):
            action = parse_action(call, basic=basic)
            return action.command if isinstance(action, Bash) else action.new if isinstance(action, Edit) else ""
    return ""
