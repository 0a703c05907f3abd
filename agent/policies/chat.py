"""The policy for a chat model: the history as messages, and the tools as tool calls or as text."""

import re

from ctxagent.agent.events import Listener
from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form, tool_form
from ctxagent.agent.policies.base import sampling_options
from ctxagent.common.digests import digest
from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notice
from ctxagent.common.text import shortened
from ctxagent.models.chat import (
    AssistantMessage,
    ChatMessage,
    ChatModel,
    ChatRequest,
    Completion,
    ToolImage,
    UserMessage,
)
from ctxagent.models.errors import (
    GarbledCall,
    ImagesRejected,
    Rejected,
    ServerFailure,
    SuspectedOverflow,
    ToolsRejected,
)
from ctxagent.models.tool_calls import with_thinking_opened
from ctxagent.store.trajectory import Step, Turn

_GARBLED_IN_A_ROW = 2  # After that, a 500 is more likely the server's own trouble.
_CHARACTERS_WORTH_FOLDING = 2000
_SMALLEST_WINDOW = 1024
# A word or a run of signs is nearly always one token or more.
_PIECE, _LEAST_TOKENS_PER_PIECE = re.compile(r"\w+|[^\w\s]+"), 0.6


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
        self._largest_accepted = 0
        self._has_been_truncated = False

    async def act(self, history: History) -> Turn:
        while True:
            request = self._request(history)
            try:
                return self._turn(await self.backend.complete(request), request, history)
            except ImagesRejected as error:
                self.sees_images = False
                self._listener(Notice(f"Warning: the model takes no images, so they are left out ({error.said})"))
            except ToolsRejected as error:
                if self.backend.config.actions != "auto":
                    raise
                self._uses_tools = False
                self._listener(Notice(f"The server takes no tool calls, so actions go as text ({error.said})"))
            except GarbledCall as error:
                self._listener(Notice(f"{error} The model is asked for another call."))
                return Turn(garbled=True)
            except (Rejected, ServerFailure) as error:
                if self._may_have_overflowed(history, error):
                    raise SuspectedOverflow(str(error)) from None
                raise

    def _may_have_overflowed(self, history: History, error: ModelError) -> bool:
        """Each server has its own words for an overflow. After a fold the prompt is no longer the longest, so a
        refusal with another cause then stands."""
        replies = sum(len(reply.text) for step in history.steps for reply in step.replies)
        is_about_the_request = not isinstance(error, Rejected) or error.status in (400, 422)
        return is_about_the_request and replies > _CHARACTERS_WORTH_FOLDING and history.size() > self._largest_accepted

    def _request(self, history: History) -> ChatRequest:
        messages: list[ChatMessage] = [UserMessage(history.task_parts(self.sees_images))]
        for step in history.steps:
            said, heard = self._exchange(step)
            messages += [said._replace(stale=True) if step.number <= history.stale_until else said, heard]
        garbled = sum(step.turn.garbled for step in history.steps[-_GARBLED_IN_A_ROW:])
        return ChatRequest(
            messages,
            sampling_options(self.backend.config, history),
            system=history.system if self._uses_tools else text_form.system_prompt(history),
            tools=tool_form.chat_tools(history.tools) if self._uses_tools else [],
            cache_key=digest(history.task, 32),
            may_be_garbled=self._uses_tools and garbled < _GARBLED_IN_A_ROW,
        )

    def _exchange(self, step: Step) -> tuple[AssistantMessage, UserMessage]:
        """Write a step as tool calls and their results, or else in the text form."""
        turn = step.turn
        if self._uses_tools and turn.form == "tools" and (turn.native or self.backend.takes_foreign_calls):
            return AssistantMessage(turn.text, turn.calls, turn.native), tool_form.heard(step, self.sees_images)
        said = AssistantMessage(text_form.turn_text(turn), native=turn.native if turn.form == "text" else None)
        texts = tool_form.with_images_left_out(text_form.replies_text(step), step, self.sees_images)
        images = [ToolImage(reply.id, reply.image) for reply in step.replies if reply.image and self.sees_images]
        return said, UserMessage([*texts, *images])

    def _turn(self, completion: Completion, request: ChatRequest, history: History) -> Turn:
        text, calls = completion.text, completion.calls
        if completion.finish == "refusal":
            words = f" It said: {shortened(' '.join(text.split()), 300)}" if text.strip() else ""
            raise ModelError(f"{self.model} refused to go on. Reword the issue, or choose another --model.{words}")
        self._largest_accepted = max(self._largest_accepted, history.size())
        self._notice_truncation(completion.usage.prompt_tokens, history)
        if not request.tools:
            calls = [] if text_form.is_still_thinking(text) else text_form.parse_calls(text)
        elif not calls and self.backend.takes_foreign_calls:  # The server may lack a parser for this model's calls.
            written = tool_form.read_calls(with_thinking_opened(text, request.tools))
            text, calls = written if written.calls else (text, calls)
        return Turn(
            text=text,
            calls=tool_form.with_ids(calls, history) if request.tools else calls,
            form="tools" if request.tools else "text",
            native=completion.native,
            cut_short=completion.finish == "length",
            usage=completion.usage,
        )

    def _notice_truncation(self, tokens_read: int, history: History) -> None:
        """Ollama drops the oldest messages of a long prompt, and only its count of tokens shows that."""
        if self._has_been_truncated or tokens_read < _SMALLEST_WINDOW or history.size() < 4 * tokens_read:
            return
        sent = [history.system, history.task, *(reply.text for step in history.steps for reply in step.replies)]
        if tokens_read < _LEAST_TOKENS_PER_PIECE * (pieces := len(_PIECE.findall("\n".join(sent)))):
            self._has_been_truncated, self.window = True, 1 << (tokens_read - 1).bit_length()
            self._listener(
                Notice(
                    f"Warning: the server truncates prompts. It read {tokens_read:,} tokens of about {pieces:,}, so "
                    f"old replies are now folded to fit {self.window:,}. Give the server a larger window "
                    "(for Ollama, set OLLAMA_CONTEXT_LENGTH=65536), and state it with --set model.window=65536."
                )
            )
