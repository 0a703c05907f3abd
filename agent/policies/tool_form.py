"""Actions as the model's own tool calls, for a chat API and for a model that is asked in token ids."""

from collections.abc import Sequence

from ctxagent.agent.history import History, image_left_out
from ctxagent.agent.policies import text_form
from ctxagent.agent.tools.specs import ToolSpec, tool_specs
from ctxagent.common.records import updated
from ctxagent.models import tool_calls
from ctxagent.models.chat import AssistantMessage, ChatMessage, ChatTool, ToolImage, ToolResult, UserMessage
from ctxagent.store.trajectory import Step, ToolCall, Turn


def chat_tools(tools: Sequence[ToolSpec]) -> list[ChatTool]:
    return [ChatTool(tool.name, tool.description, tool.schema) for tool in tools]


def read_calls(text: str) -> tool_calls.Said:
    """Read the calls that are written in a text. It knows all tools, so that `verify` reads the text as the run did."""
    return tool_calls.read_calls(text, chat_tools(tool_specs(evidence=True)))


def with_ids(calls: list[ToolCall], history: History) -> list[ToolCall]:
    """Give an id to each call that the server gave none."""
    number = history.steps[-1].number + 1 if history.steps else 1
    return [call if call.id else updated(call, id=f"c{number:04}{index:04}") for index, call in enumerate(calls)]


def conversation(history: History, sees_images: bool = False) -> list[ChatMessage]:
    """Write a history as messages, for a model that is asked in token ids."""
    messages: list[ChatMessage] = [UserMessage(history.task_parts(sees_images))]
    for step in history.steps:
        messages += [said(step.turn), heard(step, sees_images)]
    return messages


def said(turn: Turn) -> AssistantMessage:
    """Write a turn of either form as tool calls."""
    thinking, prose = text_form.thinking_and_prose(turn)
    return AssistantMessage(prose, turn.calls, tokens=turn.tokens if turn.form == "tools" else None, thinking=thinking)


def heard(step: Step, sees_images: bool) -> UserMessage:
    """Write a step's replies as the results of its calls."""
    results = [
        ToolResult(reply.call_id, reply.text, ToolImage(reply.id, reply.image) if reply.image and sees_images else None)
        for reply in step.replies
    ]
    return UserMessage(with_images_left_out(step.note, step, sees_images), results)


def with_images_left_out(text: str | None, step: Step, sees_images: bool) -> list[str]:
    """Add a line for each image that the model is not shown. The list is empty if there is nothing to say."""
    for reply in step.replies:
        if reply.image and not sees_images:
            text = f"{text or ''}\n\n{image_left_out(reply.id)}".strip()
    return [text] if text else []
