"""Asking a model for its letter: by the logits of its first token where it gives them, and else by what it writes."""

import contextlib
import gc
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, Notify
from ctxagent.evals.probe.items import estimated_tokens
from ctxagent.evals.probe.probed_models import ProbedModel, Wanted
from ctxagent.evals.probe.question import LETTERS, Letter, Message, ask, letter_tokens, loaded
from ctxagent.evals.probe.replies import answer_from_logits, chosen_letter
from ctxagent.models.chat import ChatModel, ChatOptions, Content
from ctxagent.models.connect import load_local, open_chat, token_route, without_thinking
from ctxagent.models.errors import ImagesRejected, Rejected, WindowExceeded
from ctxagent.models.tokens import TokenModel
from ctxagent.store.config import ModelConfig
from ctxagent.store.pair import Pair
from ctxagent.store.probe import Answer, Method

_MOST_TOP_LOGPROBS = 20
_REPLY_KEPT = 400
_TRIAL = Pair(query="What is x?", answer="1", supporting="x = 1", near_miss="x = 2")


class LetterReader(Protocol):
    method: Method

    async def answer(self, question: Message) -> Answer:
        """Ask one question. Raises WindowExceeded, or another ModelError once retries are spent."""


@contextlib.asynccontextmanager
async def open_reader(probed: ProbedModel, listener: Notify) -> AsyncIterator[LetterReader]:
    """Open a model with the best method that it offers. A local one answers one question at a time."""
    if probed.is_local:
        listener(Notice(f"Loading {probed.label}", transient=True))
        gc.collect()  # The last model's weights.
        model = load_local(probed.config.name or "", without_thinking(probed.config), use_gpu=True)
        yield TokenLogitsReader(model, await letter_tokens(model.tokenizer))
    else:
        async with open_chat(probed.config, listener) as chat:
            yield await _served_reader(chat, probed.wanted, listener)


async def _served_reader(chat: ChatModel, wanted: Wanted, listener: Notify) -> LetterReader:
    if wanted != "generate" and chat.gives_logprobs:
        if chat.served.is_vllm or chat.config.api == "vllm":
            chat = chat.with_settings(without_thinking(chat.config), listener)
        if model := await token_route(chat):
            return TokenLogitsReader(model, await letter_tokens(model.tokenizer))
        # A trial question settles the method once, so that one score is never a blend of two.
        with contextlib.suppress(Rejected):  # If that was for another reason, the first real question says so.
            if (await ChatLogitsReader(chat).answer(ask(_TRIAL, "A").message)).choice != "unparsed":
                return ChatLogitsReader(chat)
    if wanted == "logits":
        raise InputError(f"{chat.endpoint.name} gives no letter logits for {chat.name}. Leave --method out.")
    return GeneratingReader(chat)


class TokenLogitsReader:
    method: Method = "logits"

    def __init__(self, model: TokenModel, letters: dict[Letter, list[int]]) -> None:
        self._model = model
        self._letters = letters

    async def answer(self, question: Message) -> Answer:
        with _explaining_images():
            scores, tokens = await self._model.next_token(loaded(question), [*self._letters["A"], *self._letters["B"]])
        a, b = (max(scores[token] for token in self._letters[letter]) for letter in LETTERS)
        return answer_from_logits(a, b, tokens)


class ChatLogitsReader:
    method: Method = "logits"

    def __init__(self, model: ChatModel) -> None:
        self._model = model

    async def answer(self, question: Message) -> Answer:
        options = ChatOptions(max_tokens=1, top_logprobs=_MOST_TOP_LOGPROBS)
        with _explaining_images():
            completion = await self._model.ask(_within_window(question, self._model.config), options)
        top = completion.top_logprobs
        a, b = (max((top[text] for text in (letter, f" {letter}") if text in top), default=None) for letter in LETTERS)
        return answer_from_logits(a, b, completion.usage.prompt_tokens)


class GeneratingReader:
    method: Method = "generate"

    def __init__(self, model: ChatModel) -> None:
        self._model = model

    async def answer(self, question: Message) -> Answer:
        with _explaining_images():
            completion = await self._model.ask(_within_window(question, self._model.config))
        return Answer(
            choice=chosen_letter(completion.text, cut_short=completion.finish == "length"),
            method=self.method,
            prompt_tokens=completion.usage.prompt_tokens,
            reply=completion.text[-_REPLY_KEPT:],
        )


def _within_window(question: Message, config: ModelConfig) -> Content:
    """Load a question if it fits a window that the user has set. Some servers cut a long prompt in silence."""
    if config.window and estimated_tokens(question) >= config.window:
        raise WindowExceeded
    return loaded(question)


@contextlib.contextmanager
def _explaining_images() -> Iterator[None]:
    try:
        yield
    except ImagesRejected as error:
        raise ModelError(f"{error} Image pairs need a model that takes two images in one message.") from None
