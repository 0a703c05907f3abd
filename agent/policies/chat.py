"""The policy for a chat model: the history as messages, and the tools as tool calls or as text."""

from ctxagent.agent.events import Listener
from ctxagent.agent.history import History, image_left_out
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import sampling_options
from ctxagent.common.digests import digest
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.models.chat import (
    AssistantMessage,
    ChatMessage,
    ChatModel,
    ChatRequest,
    ChatTool,
    Completion,
    ToolImage,
    ToolResult,
    UserMessage,
)
from ctxagent.models.errors import ImagesRejected, ToolsRejected
from ctxagent.store.trajectory import Step, ToolCall, Turn


class ChatPolicy:
    """Tools and images are assumed to work until the server refuses them."""

    def __init__(self, backend: ChatModel, listener: Listener) -> None:
        self.backend = backend
        self.kind = backend.kind
        self.model = backend.name
        self.window = backend.window
        self.prices = backend.prices
        self.sees_images = True
        self._listener = listener
        self._uses_tools = backend.config.actions != "text" or not backend.may_lack_tools

    async def act(self, history: History) -> Turn:
        while True:
            request = self._request(history)
            try:
                return _turn(await self.backend.complete(request), request, history)
            except ImagesRejected as error:
                self.sees_images = False
                self._listener(Notice(f"Warning: the model takes no images, so they are left out ({error.said})"))
            except ToolsRejected as error:
                if self.backend.config.actions != "auto":
                    raise
                self._uses_tools = False
                self._listener(Notice(f"The server takes no tool calls, so actions go as text ({error.said})"))

    def _request(self, history: History) -> ChatRequest:
        messages: list[ChatMessage] = [UserMessage(history.task_parts(self.sees_images))]
        for step in history.steps:
            messages += self._exchange(step)
        return ChatRequest(
            messages,
            sampling_options(self.backend.config, history),
            system=history.system if self._uses_tools else text_form.system_prompt(history),
            tools=[ChatTool(t.name, t.description, t.schema) for t in history.tools] if self._uses_tools else [],
            cache_key=digest(history.task, 32),
        )

    def _exchange(self, step: Step) -> tuple[AssistantMessage, UserMessage]:
        """Write a step as tool calls and their results, or else in the text form."""
        turn = step.turn
        images = {r.id: ToolImage(r.id, r.image) for r in step.replies if r.image and self.sees_images}
        if self._uses_tools and turn.form == "tools" and (turn.native or self.backend.takes_foreign_calls):
            results = [ToolResult(reply.call_id, reply.text, images.get(reply.id)) for reply in step.replies]
            said, heard = AssistantMessage(turn.text, turn.calls, turn.native), self._with_left_out(step.note, step)
            return said, UserMessage(heard, results)
        said = AssistantMessage(text_form.turn_text(turn), native=turn.native if turn.form == "text" else None)
        return said, UserMessage([*self._with_left_out(text_form.replies_text(step), step), *images.values()])

    def _with_left_out(self, text: str | None, step: Step) -> list[str]:
        """Add a line for each image that the model is not shown. The list is empty if there is nothing to say."""
        for reply in step.replies:
            if reply.image and not self.sees_images:
                text = f"{text or ''}\n\n{image_left_out(reply.id)}".strip()
        return [text] if text else []


def _turn(completion: Completion, request: ChatRequest, history: History) -> Turn:
    return Turn(
        text=completion.text,
        calls=_with_ids(completion.calls, history) if request.tools else text_form.parse_calls(completion.text),
        form="tools" if request.tools else "text",
        native=completion.native,
        cut_short=completion.finish == "length",
        usage=completion.usage,
    )


def _with_ids(calls: list[ToolCall], history: History) -> list[ToolCall]:
    """Give an id to each call that the server gave none."""
    number = history.steps[-1].number + 1 if history.steps else 1
    return [call if call.id else updated(call, id=f"c{number:04}{index:04}") for index, call in enumerate(calls)]
