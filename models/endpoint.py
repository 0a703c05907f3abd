"""HTTP to a model server: streams, retries, and errors that say what to do."""

import asyncio
import copy
import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple, Self

import httpx

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, Notify
from ctxagent.common.http import ReplyTooLarge, send_bounded
from ctxagent.common.text import REDACTED, redact, shortened, url_secrets, without_credentials
from ctxagent.models.errors import GarbledCall, Rejected, ServerFailure, Unreachable, WindowExceeded
from ctxagent.models.failures import Failure, read_failure
from ctxagent.models.streams import Assemble, Json, read_events
from ctxagent.store.config import ModelConfig
from ctxagent.store.policy import SERVED_NAME

MALFORMED = (LookupError, TypeError, AttributeError, ValueError)
"""What reading an answer of the wrong shape raises."""

AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com", ".openai.azure.us")
LONGEST_WAIT_SECONDS = 600
MAX_REPLY_BYTES = 64 << 20  # An edited image, or the log-probabilities of a long reply, take a few MB.
_TRIES_AT_ONE_CALL = 3
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 2
_CHECK_THE_URL = "Check that it is up and that --base-url is right."
_RATE_LIMITED = "That is a rate limit. Try again later, or run fewer tasks at once."


class MultipartForm(NamedTuple):
    """A multipart body. Each file is its name, its bytes and its media type."""

    data: dict[str, str]
    files: dict[str, tuple[str, bytes, str]]


def bearer_headers(config: ModelConfig) -> dict[str, str]:
    return {"Authorization": f"Bearer {config.key}"} if config.key else {}


class Endpoint:
    """The server at `config.base_url`. The key goes as a bearer token, unless `headers` carry it another way."""

    def __init__(self, config: ModelConfig, listener: Notify, headers: dict[str, str] | None = None) -> None:
        self.config = config
        self.url = _parse_url(config.base_url or "")
        self.name = without_credentials(str(self.url.copy_with(query=None))).rstrip("/")
        self.notify = listener
        self._key = config.key
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("The API key holds characters that no key has. Copy it again.")
        self._headers = bearer_headers(config) if headers is None else headers
        self._tls = httpx.create_ssl_context()
        # One client for each request in flight: a shared pool's bookkeeping grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []

    def with_settings(self, config: ModelConfig, listener: Notify) -> Self:
        """Share this endpoint's URL, key and connections, under other retries, time-outs and options."""
        twin = copy.copy(self)
        twin.config, twin.notify = config, listener
        return twin

    async def request(
        self,
        path: str,
        body: object = None,
        *,
        retries: int | None = None,
        plain: bool = False,
        assemble: Assemble | None = None,
        may_be_garbled: bool = False,
    ) -> Json:
        """Send a GET, or a POST if there is a body. `path` is relative to the base URL, and may climb out of it.

        A `plain` route answers in text, which is not returned. If the answer is a stream, `assemble` joins it.
        With `may_be_garbled`, a 500 that keeps coming is put down to the model's tool call.
        """
        base = self.url.copy_with(path=self.url.path.rstrip("/") + "/")
        url = base.join(path).copy_with(query=self.url.query or None)
        retries = self.config.retries if retries is None else retries
        statuses: list[int] = []
        for attempt in range(retries + 1):
            wait, cure = min(0.5 * 2**attempt, 30) * random.uniform(0.75, 1), _CHECK_THE_URL
            kind: type[ModelError] = Unreachable
            try:
                response = await self._send(url, body, self._sign_of_life() if assemble else lambda: None)
            except ReplyTooLarge as error:
                raise ModelError(f"The model server at {self.name} sent {error}. Check --base-url.") from None
            except httpx.ReadTimeout:
                problem = f"sent no whole reply within {self.config.request_timeout:g} s (`request_timeout`)"
            except httpx.RequestError as error:
                problem = f"cannot be reached ({self._hidden(str(error)) or type(error).__name__})"
            else:
                answer = _answer(response, assemble)
                if response.is_success and (answer or plain) and not answer.get("error"):
                    return answer
                failure = read_failure(response, answer)
                statuses.append(failure.status)
                problem = self._raise_unless_passing(response, failure)
                keeps_failing = attempt and statuses == [500] * min(_TRIES_AT_ONE_CALL, retries + 1)
                if may_be_garbled and (keeps_failing or failure.is_about_a_call):
                    raise GarbledCall(f"The model server at {self.name} {problem}.")
                kind = ServerFailure if failure.status == 500 else ModelError
                if failure.status == 429:  # Most limits are for a minute, so the waits add up to two.
                    wait, cure = min(0.5 * 3**attempt, 60), _RATE_LIMITED
                wait = max(wait, failure.delay)
            logging.getLogger(__name__).debug("%s, attempt %d: the server %s", path, attempt + 1, problem)
            if attempt == retries or wait > LONGEST_WAIT_SECONDS:
                break
            self.notify(Notice(f"The model server {problem}. Trying again in {wait:.0f} s", transient=True))
            await asyncio.sleep(wait)
        raise kind(f"The model server at {self.name} {problem}. {cure}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _send(self, url: httpx.URL, body: object, on_chunk: Callable[[], None]) -> httpx.Response:
        client = self._idle.pop() if self._idle else self._new_client()
        content: Json = body._asdict() if isinstance(body, MultipartForm) else {"json": body}
        method, seconds = "GET" if body is None else "POST", self.config.request_timeout
        try:
            return await send_bounded(
                client,
                method,
                url,
                seconds=seconds,
                max_bytes=MAX_REPLY_BYTES,
                on_chunk=on_chunk,
                headers=self._headers,
                **content,
            )
        finally:
            self._idle.append(client)

    def _sign_of_life(self) -> Callable[[], None]:
        began = shown = time.monotonic()

        def show() -> None:
            nonlocal shown
            if time.monotonic() - shown > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
                shown = time.monotonic()
                self.notify(Notice(f"The model is writing ({shown - began:.0f} s)", transient=True))

        return show

    def _new_client(self) -> httpx.AsyncClient:
        # A proxy cannot reach this machine's loopback.
        remote = self.url.host not in ("127.0.0.1", "localhost", "::1")
        timeout = httpx.Timeout(None, connect=10)
        return httpx.AsyncClient(timeout=timeout, verify=self._tls, trust_env=remote)

    def _raise_unless_passing(self, response: httpx.Response, failure: Failure) -> str:
        """Raise for a failure that a retry would repeat, and describe one that may pass."""
        status, said = failure.status, shortened(self._hidden(failure.words), 400)
        if failure.is_overflow:
            raise WindowExceeded(said=said)
        if failure.is_about_a_call and not failure.may_pass:
            raise GarbledCall(f"The model server at {self.name} could not read the model's call ({status}: {said}).")
        if status in (401, 403):
            refused = "refused the API key" if self._key else "was sent no API key, and refused the request"
            cure = self.config.key_advice
            if not self._key and not self.url.userinfo:
                cure += " If its URL needs a user and a password, give the whole URL with --base-url."
            raise Rejected(f"The model server at {self.name} {refused} ({status}: {said}). {cure}", status, said)
        if response.has_redirect_location:
            target = shortened(self._hidden(response.headers["location"].partition("?")[0]), 200)
            message = f"The model server at {self.name} redirects to {target}. A redirect is not followed, since the "
            raise Rejected(message + "key and the code would go with it. Check --base-url.", status, said)
        # A vLLM that has just restarted lacks the promoted adapter for a few seconds.
        is_reloading = status == 404 and "does not exist" in said and SERVED_NAME.search(said)
        if not (failure.may_pass or is_reloading):
            raise Rejected(f"The model server at {self.name} refused the request ({status}: {said}).", status, said)
        return f"answered {status}: {said}"

    def _hidden(self, text: str) -> str:
        """Hide the key and the URL's secrets, which a server may quote in its error."""
        text = text.replace(f"?{self.url.query.decode()}", f"?{REDACTED}") if self.url.query else text
        return without_credentials(redact(text, [self._key, *url_secrets(self.config.base_url or "")]))


def _parse_url(text: str) -> httpx.URL:
    if REDACTED in text:
        raise InputError(f"{text} was stored without its query, which may hold a key. Give it again with --base-url.")
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        # In a malformed URL, a password or a key may be anywhere before an `@` or after a `?`.
        shown = "" if "@" in text or "?" in text else f", not {text!r}"
        raise InputError(f"--base-url must look like http://localhost:8000/v1{shown}.")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
    return url.copy_with(path=path or ("/openai/v1" if url.host.endswith(AZURE_HOSTS) else "/v1"))


def _answer(response: httpx.Response, assemble: Assemble | None) -> Json:
    """Read the reply, whether it was streamed or not. One that holds no completion becomes an error."""
    if assemble and response.is_success and "event-stream" in response.headers.get("content-type", ""):
        events = list(read_events(response.content.decode(errors="replace")))
        if failed := next((event for event in events if event.get("error") or event.get("type") == "error"), None):
            return {"error": failed.get("error") or failed}
        try:
            answer = assemble(events) or {"error": "its stream broke off"}
        except (*MALFORMED, RecursionError):
            return {"error": "its stream could not be read"}
    else:
        answer = _json_object(response)
    return answer | {"error": answer.get("error") or "no completion"} if not answer.get("choices", True) else answer


def _json_object(response: httpx.Response) -> Json:
    try:
        answer = response.json()
    except (ValueError, RecursionError):
        return {}
    if isinstance(answer, list):  # Gemini wraps an error in a list, and some servers list models bare.
        return answer[0] if response.is_error and answer and isinstance(answer[0], dict) else {"data": answer}
    return answer if isinstance(answer, dict) else {}
