"""The chat interface: messages and tools go in, and a completion with its usage comes out.

A back end is a subclass of `ChatModel` in a file of its own, and an entry in `connect.py`.
"""

import abc
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notice, Notify
from ctxagent.common.text import encodable, printable, redact
from ctxagent.models.concessions import Concession, next_concession
from ctxagent.models.endpoint import MALFORMED, Endpoint, bearer_headers
from ctxagent.models.errors import ImagesRejected, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.streams import Json
from ctxagent.models.usage import priced
from ctxagent.store.config import ModelConfig
from ctxagent.store.trajectory import Image, Tokens, ToolCall, Usage

Content = str | Sequence[str | Image]
"""What a user says: text, or text and images in the order in which they are read."""

NO_IMAGES = re.compile(r"image|vision|multi-?modal|content must be a string", re.IGNORECASE)


class ToolImage(NamedTuple):
    """An image that a tool gave. `source` names the reply, for an API that must send the image apart from it."""

    source: str
    image: Image


class ToolResult(NamedTuple):
    call_id: str
    text: str
    image: ToolImage | None = None


class UserMessage(NamedTuple):
    """`results` answer the calls of the message before, and are read before `content`."""

    content: str | Sequence[str | Image | ToolImage]
    results: Sequence[ToolResult] = ()


class AssistantMessage(NamedTuple):
    """An earlier answer. `calls` is None if it is to be read as text alone.

    If this model gave it, `native` or `tokens` hold it exactly as it was given. It is `stale` if the conversation
    before it has changed since. `thinking` is for a prompt of ids, where there are no `tokens`.
    """

    text: str
    calls: Sequence[ToolCall] | None = None
    native: Json | None = None
    tokens: Tokens | None = None
    stale: bool = False
    thinking: str = ""


ChatMessage = UserMessage | AssistantMessage


class ChatTool(NamedTuple):
    """A tool that the model may call. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: Json

    @property
    def as_function(self) -> Json:
        """The form that `/chat/completions` and chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}


class ChatOptions(NamedTuple):
    """How to sample. What is None is left to the server, and what an API lacks is not sent."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_logprobs: int | None = None

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """Take the options from the user's settings."""
        return cls(config.max_reply_tokens, config.temperature, config.top_p, config.seed)


class ChatRequest(NamedTuple):
    """A conversation that will go on has a `cache_key`, which asks the server to keep its prefix.

    With `may_be_garbled`, a server that keeps failing is taken to be unable to read the model's tool call.
    """

    messages: Sequence[ChatMessage]
    options: ChatOptions
    system: str | None = None
    tools: Sequence[ChatTool] = ()
    cache_key: str | None = None
    may_be_garbled: bool = False

    @property
    def has_images(self) -> bool:
        return has_images(self.messages)


@dataclass(frozen=True)
class Completion:
    """A model's answer. A call's id is empty if the server gave none.

    `native` is the provider's own message, with its reasoning and signatures, to be sent back in later requests.
    `top_logprobs` holds the likeliest first tokens, if they were asked for and the server gave them.
    """

    text: str
    calls: list[ToolCall]
    native: Json
    finish: Literal["stop", "length", "refusal"]
    usage: Usage
    top_logprobs: dict[str, float] = field(default_factory=dict)

    @property
    def answer(self) -> str:
        """The printable text after the model's thinking. It is empty if the model was cut short."""
        return "" if self.finish == "length" else printable(self.text.rpartition("</think>")[2].strip())


class ChatModel(abc.ABC):
    """A model behind a chat API. Retries, time-outs, keys and prices are handled here for every back end."""

    kind: str
    """The value of `model.api` that chooses this back end. Trajectories record it."""
    route: ClassVar[str]
    """The path under the base URL that takes a request."""
    gives_logprobs: ClassVar[bool] = False
    may_lack_tools: ClassVar[bool] = False
    """Whether some servers of this API take no tool calls, so that `model.actions` applies."""
    takes_foreign_calls: ClassVar[bool] = False
    """Whether an earlier message may hold tool calls that another model made."""
    streaming: ClassVar[Json] = {}
    """The fields that ask for a stream. A back end that has any also needs `assemble`."""
    concessions: ClassVar[Sequence[Concession]] = ()
    """What may be given up if the server refuses a request."""

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        self.endpoint = endpoint
        self.served = served
        self.config = endpoint.config
        self.name = served.name
        self.window = served.window
        self.prices = self.config.prices or served.prices
        self.has_answered = False
        self._conceded: list[Concession] = []
        self._not_needed: list[Concession] = []  # The server has taken a request without them.

    async def complete(self, request: ChatRequest) -> Completion:
        """Send a conversation. Raises one of the errors in `errors.py`, or ModelError."""
        body = self.body(request)
        if body.get("stream", not request.options.top_logprobs):
            body = self.streaming | body
        answer = await self._send(body, request)
        self.has_answered = True
        try:
            completion = self.read(answer, body)
        except MALFORMED:
            raise ModelError(
                f"{self.endpoint.name} did not answer with a chat completion. Check --base-url and --api."
            ) from None
        return replace(completion, usage=priced(completion.usage, self.prices))

    async def ask(self, content: Content, options: ChatOptions | None = None) -> Completion:
        """Send one message. The text of the answer holds none of the connection's secrets, so it can be stored."""
        completion = await self.complete(self.question(content, options))
        return replace(completion, text=redact(encodable(completion.text), self.config.secrets))

    def question(self, content: Content, options: ChatOptions | None = None) -> ChatRequest:
        """Build the request for one message, with the user's settings unless `options` are given."""
        return ChatRequest([UserMessage(without_blanks(content))], options or ChatOptions.of(self.config))

    def with_settings(self, config: ModelConfig, listener: Notify) -> Self:
        """Return the same model on the same connections, with other settings."""
        return type(self)(self.endpoint.with_settings(config, listener), self.served)

    @staticmethod
    def headers(config: ModelConfig) -> dict[str, str]:
        """Return the headers that carry the key."""
        return bearer_headers(config)

    @abc.abstractmethod
    def body(self, request: ChatRequest) -> Json:
        """Write a request in this API's form."""

    @staticmethod
    def assemble(events: list[Json]) -> Json | None:
        """Join the events of a stream into the answer that `read` takes. None if the stream broke off."""
        return None

    @abc.abstractmethod
    def read(self, answer: Json, body: Json) -> Completion:
        """Read the server's answer to `body`. A malformed one may raise any of MALFORMED."""

    def explain(self, error: Rejected, request: ChatRequest) -> ModelError:
        """Turn a refusal into the most specific error that fits it."""
        if request.has_images and NO_IMAGES.search(error.said):
            return ImagesRejected(str(error), error.status, error.said)
        return self.served.unknown_model(self.endpoint.name, error.said) if error.status == 404 else error

    async def _send(self, body: Json, request: ChatRequest) -> Json:
        """Give up one thing after another until the server takes the request. A blind try hides no refusal."""
        for concession in self._conceded:
            body = concession.apply(body)
        made: list[Concession] = []
        refusals: list[Rejected] = []
        while True:
            try:
                answer = await self.endpoint.request(
                    self.route, body, assemble=self.assemble, may_be_garbled=request.may_be_garbled
                )
                break
            except Rejected as error:
                if (explained := self.explain(error, request)) is not error or error.status not in (400, 422):
                    raise explained from None
                refusals.append(error)
                chosen = next_concession(self.concessions, body, error.said)
                # What the user put in `model.extra` is theirs to take out.
                if not chosen or (self.config.extra.keys() & body.keys()) - chosen.apply(body).keys():
                    blind = [refusal for refusal, each in zip(refusals, made, strict=False) if not each.hint]
                    raise (*blind, error)[0] from None
                body = chosen.apply(body)
                made.append(chosen)
        for refusal, concession in zip(refusals, made, strict=True):
            if concession in self._not_needed:  # It only happened to help, as by making a long prompt shorter.
                self.endpoint.notify(Notice(f"For one refused request, {concession.change} ({refusal.said})"))
            elif concession not in self._conceded:
                self._conceded.append(concession)
                self.endpoint.notify(Notice(f"The server refused a request, so {concession.change} ({refusal.said})"))
        untried = (each for each in self.concessions if not each.hint and each not in self._not_needed)
        self._not_needed += [each for each in untried if each.apply(body) != body]
        return answer


def has_images(messages: Sequence[ChatMessage]) -> bool:
    return any(
        any(result.image for result in message.results)
        or not (isinstance(message.content, str) or all(isinstance(part, str) for part in message.content))
        for message in messages
        if isinstance(message, UserMessage)
    )


def without_blanks(content: Content) -> Content:
    """Drop the parts that are blank text, which Anthropic refuses."""
    return content if isinstance(content, str) else [p for p in content if not isinstance(p, str) or p.strip()]


def arguments_of(call: ToolCall) -> Json:
    """Parse a call's arguments. Malformed ones give an empty dictionary."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def call_of(id: object, name: object, arguments: object) -> ToolCall:
    """Read a call's parts, whatever types the server gave them."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return ToolCall(id="" if id is None else str(id), name=str(name or ""), arguments=text or "{}")


def storable(value: Any) -> Any:
    """Replace what is neither JSON nor UTF-8, such as NaN, so that a server's message can be stored and sent back."""
    return json.loads(encodable(json.dumps(value, ensure_ascii=False)), parse_constant=lambda _: None)


def given(**fields: Any) -> Json:
    """Return the fields that are not None, for the body of a request."""
    return {name: value for name, value in fields.items() if value is not None}
