"""A chat model that helps to make pairs. Its answers are kept on disk, so that a second run asks nothing again."""

import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notify
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.evals.probe.question import Message, loaded
from ctxagent.models.chat import ChatModel
from ctxagent.models.connect import open_chat
from ctxagent.store.config import ModelConfig


@dataclass(frozen=True)
class CachedChat:
    chat: ChatModel

    @property
    def model(self) -> str:
        return self.chat.name

    async def ask(self, message: Message, usable: re.Pattern[str]) -> str:
        """Return the answer, which is empty if it was cut short. Only a `usable` one is kept. Raises WindowExceeded."""
        content = loaded(message)
        body = self.chat.body(self.chat.question(content))
        kept = state_dir("verdicts") / digest_of_value(body)
        if kept.exists():
            return kept.read_bytes().decode()
        answer = (await self.chat.ask(content)).answer
        if usable.search(answer):
            write_atomically(kept, answer.encode())
        return answer


@contextlib.asynccontextmanager
async def open_cached_chat(config: ModelConfig, listener: Notify) -> AsyncIterator[CachedChat]:
    if not config.base_url:
        raise InputError("A model helps with pairs only through an endpoint. Add --base-url, or drop --model.")
    async with open_chat(config, listener) as chat:
        yield CachedChat(chat)
