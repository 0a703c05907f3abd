"""The models of a probe: how each is named, told apart from others, and reached."""

import contextlib
import gc
import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.connect import without_thinking
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.extras import optional
from ctxagent.common.records import updated
from ctxagent.evals.probe.items import digest
from ctxagent.evals.probe.question import Message
from ctxagent.evals.probe.readers import AnthropicReader, ChatLogitsReader, GeneratingReader, VllmReader
from ctxagent.models import anthropic
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import ServedModel, find_model
from ctxagent.models.spec import LOCAL, parse_model_spec
from ctxagent.store.config import ModelConfig
from ctxagent.store.keys import ANTHROPIC_HOST
from ctxagent.store.probe import Answer, Method

Wanted = Literal["auto", "logits", "generate"]

_BESIDE_THE_POINT = {"api_key", "actions", "prices", "retries", "request_timeout"}


class LetterReader(Protocol):
    method: Method

    async def answer(self, question: Message) -> Answer:
        """Raises WindowExceeded, or ModelError once retries are spent."""


@dataclass(frozen=True)
class ProbedModel:
    label: str
    config: ModelConfig
    wanted: Wanted

    @property
    def is_local(self) -> bool:
        return not self.config.base_url

    def fingerprint(self) -> str:
        """It takes in a folder's files, so that weights trained again into the same folder are asked again."""
        folder = Path(os.path.expanduser(self.config.name or ""))
        files = sorted(filter(Path.is_file, folder.iterdir())) if self.is_local and os.path.isdir(folder) else []
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return digest(ascii((self.config.model_dump(exclude=_BESIDE_THE_POINT), self.wanted, stamps)))


def model_of(spec: str, configure: Callable[[dict[str, Any]], ModelConfig]) -> ModelConfig:
    """`spec` is NAME, NAME@local or NAME@URL[#KEY_VARIABLE]. `configure` adds its settings to the user's."""
    name, place, key = parse_model_spec(spec)
    config = configure({"name": name})
    return config.at(None if place == LOCAL else place, key=key) if place else config


def read_probed_models(
    specs: Sequence[str], configure: Callable[[dict[str, Any]], ModelConfig], wanted: Wanted
) -> list[ProbedModel]:
    contenders = []
    for spec in dict.fromkeys(specs or [""]):
        config = model_of(spec, configure)
        if not config.base_url and not config.name:
            raise InputError("Name a model with --model: a Hugging Face name, a folder, or NAME@URL for a server.")
        if not config.base_url and wanted == "generate":
            raise InputError(
                f"{config.name} is local, and so is read by its logits. Serve it to use --method generate."
            )
        contenders.append(ProbedModel(config.name or "", config, wanted))
    return contenders


async def named(contenders: Sequence[ProbedModel], listener: Listener) -> list[ProbedModel]:
    """With the server's own model where none was named, and with labels that differ."""
    resolved: list[ProbedModel] = []
    for contender in contenders:
        config = contender.config
        if not config.name:
            async with contextlib.aclosing(_Connection(config, listener)) as connection:
                config = updated(config, name=(await find_model(connection.endpoint)).name)
        earlier = sum(each.config.name == config.name for each in resolved)
        resolved.append(replace(contender, config=config, label=f"{config.name}" + f" ({earlier + 1})" * bool(earlier)))
    return resolved


@contextlib.asynccontextmanager
async def open_reader(contender: ProbedModel, listener: Listener) -> AsyncIterator[LetterReader]:
    if contender.is_local:
        listener(Notice(f"Loading {contender.label}", transient=True))
        gc.collect()  # The last model's weights.
        local = optional("ctxagent.models.local.model", "local")
        yield await local.LocalReader.create(without_thinking(contender.config))
    else:
        async with contextlib.aclosing(_Connection(contender.config, listener)) as connection:
            yield await connection.reader(contender.wanted)


class _Connection:
    def __init__(self, config: ModelConfig, listener: Listener) -> None:
        self.endpoint = Endpoint(config, listener)
        host = self.endpoint.url.host
        self._is_anthropic = config.api == "anthropic" or (config.api == "auto" and host == ANTHROPIC_HOST)
        if self._is_anthropic:
            self.endpoint.headers = anthropic.headers(config)

    async def reader(self, wanted: Wanted) -> LetterReader:
        served = await find_model(self.endpoint)
        if wanted != "generate" and not self._is_anthropic and (reader := await self._by_logits(served)):
            return reader
        if wanted == "logits":
            raise InputError(f"{self.endpoint.name} gives no letter logits for {served.name}. Leave --method out.")
        return AnthropicReader(self.endpoint, served) if self._is_anthropic else GeneratingReader(self.endpoint, served)

    async def aclose(self) -> None:
        await self.endpoint.close()

    async def _by_logits(self, served: ServedModel) -> LetterReader | None:
        config = self.endpoint.config
        if served.is_vllm or config.api == "vllm":
            self.endpoint.config = without_thinking(config)
        if config.api == "vllm":
            return await VllmReader.create(self.endpoint, served)
        if config.api == "auto" and served.is_vllm:
            with contextlib.suppress(Rejected):  # A gateway in front of vLLM may pass on the chat route alone.
                return await VllmReader.create(self.endpoint, served)
        chat = ChatLogitsReader(self.endpoint, served)
        return chat if await chat.works() else None
