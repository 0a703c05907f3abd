"""A served model that helps to make pairs. Its answers are kept, so that a second run asks nothing again."""

import contextlib
import hashlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.text import printable, redact
from ctxagent.evals.probe.question import Message
from ctxagent.evals.probe.readers import chat_content
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.listing import find_model
from ctxagent.store.config import ModelConfig


@dataclass(frozen=True)
class CachedChat:
    endpoint: Endpoint
    model: str

    async def ask(self, message: Message, usable: re.Pattern[str]) -> str:
        """An answer that was cut short is empty. Only a `usable` one is kept. Raises WindowExceeded."""
        config = self.endpoint.config
        body = {"model": self.model, "messages": [{"role": "user", "content": chat_content(message)}]}
        body |= config.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True) | config.extra
        kept = state_dir("verdicts") / hashlib.sha256(ascii(body).encode()).hexdigest()
        if kept.exists():
            return kept.read_bytes().decode()
        try:
            choice = (await self.endpoint.request("chat/completions", body))["choices"][0]
            text = "" if choice.get("finish_reason") == "length" else choice["message"].get("content") or ""
            said = redact(printable(text.rpartition("</think>")[2].strip()), config.secrets)
        except (LookupError, TypeError, AttributeError):
            raise ModelError(f"{self.endpoint.name} did not answer with a chat completion. Check --base-url.") from None
        if usable.search(said):
            write_atomically(kept, said.encode())
        return said


@contextlib.asynccontextmanager
async def open_cached_chat(config: ModelConfig, listener: Listener) -> AsyncIterator[CachedChat]:
    if not config.base_url:
        raise InputError("A model helps with pairs only through an endpoint. Add --base-url, or drop --model.")
    async with Endpoint(config, listener) as endpoint:
        yield CachedChat(endpoint, (await find_model(endpoint)).name)
