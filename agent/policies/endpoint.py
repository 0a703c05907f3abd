"""HTTP to a model server: retries, and errors that say what to do."""

import asyncio
import random
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, Self

import httpx

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.store.config import ModelConfig
from ctxagent.store.errors import InputError, ModelError
from ctxagent.store.policy import SERVED_NAME
from ctxagent.store.text import redact, shortened, without_credentials

LONGEST_WAIT_SECONDS = 600

_TOO_LONG = re.compile(
    r"context[ _-]?(length|window|size)|maximum context|(prompt|input) is too long|too many (input )?tokens"
    r"|exceeds the maximum number of tokens|maximum (prompt|model) length|reduce the length",
    re.IGNORECASE,
)
# An empty account, and an image for a model without vision, which some servers answer with a 500.
_LASTING = re.compile(r"insufficient_quota|credit balance|image input", re.IGNORECASE)


class Rejected(ModelError):
    """The server refused this request, and would again."""

    def __init__(self, message: str, status: int, said: str) -> None:
        super().__init__(message)
        self.status = status
        self.said = said


class Form(NamedTuple):
    """A multipart body. Each file is its name, its bytes and its media type."""

    data: dict[str, str]
    files: dict[str, tuple[str, bytes, str]]


class Endpoint:
    def __init__(self, config: ModelConfig, listener: Listener) -> None:
        self.config = config
        self.url = _parse_url(config.base_url or "")
        self.name = without_credentials(str(self.url.copy_with(query=None))).rstrip("/")
        self._listener = listener
        self._key = "".join(config.secrets).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("The API key holds characters that no key has. Copy it again into OPENAI_API_KEY.")
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._tls = httpx.create_ssl_context()
        # One client for each request in flight: a shared pool's bookkeeping grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []

    async def request(
        self, path: str, body: object = None, *, retries: int | None = None, plain: bool = False
    ) -> dict[str, Any]:
        """GET, or POST if there is a body. `path` is relative to the base URL, and may climb out of it.

        A `plain` route answers in text, which is not returned.
        """
        base = self.url.copy_with(path=self.url.path.rstrip("/") + "/")
        url = base.join(path).copy_with(query=self.url.query or None)
        retries = self.config.retries if retries is None else retries
        for attempt in range(retries + 1):
            wait = min(0.5 * 2**attempt, 30) * random.uniform(0.75, 1)
            try:
                response = await self._send(url, body)
            except httpx.RequestError as error:
                problem = f"cannot be reached ({str(error) or type(error).__name__})"
            else:
                answer = _json_object(response)
                if response.is_success and (answer or plain) and not answer.get("error"):
                    return answer
                problem = self._raise_unless_passing(response, answer)
                wait = max(wait, _retry_after(response))
            if attempt == retries or wait > LONGEST_WAIT_SECONDS:
                break
            self._listener(Notice(f"The model server {problem}. Trying again in {wait:.0f} s", transient=True))
            await asyncio.sleep(wait)
        raise ModelError(
            f"The model server at {self.name} {problem}. Check that it is up and that --base-url is right."
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _send(self, url: httpx.URL, body: object) -> httpx.Response:
        client = self._idle.pop() if self._idle else self._new_client()
        content: dict[str, Any] = body._asdict() if isinstance(body, Form) else {"json": body}
        try:
            return await client.request("GET" if body is None else "POST", url, headers=self.headers, **content)
        finally:
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        # A proxy cannot reach this machine's loopback.
        remote = self.url.host not in ("127.0.0.1", "localhost", "::1")
        timeout = httpx.Timeout(self.config.request_timeout, connect=10)
        return httpx.AsyncClient(timeout=timeout, verify=self._tls, trust_env=remote)

    def _raise_unless_passing(self, response: httpx.Response, answer: dict[str, Any]) -> str:
        status = response.status_code
        said = shortened(" ".join(redact(_error_text(answer) or response.text, [self._key]).split()), 400)
        if status == 413 or (status != 429 and _TOO_LONG.search(response.text)):
            raise WindowExceeded
        if status in (401, 403):
            cure = "Set OPENAI_API_KEY to a key that it accepts." if self._key else "Set OPENAI_API_KEY to your key."
            raise Rejected(
                f"The model server at {self.name} refused the API key ({status}: {said}). {cure}", status, said
            )
        # A vLLM that has just restarted lacks the promoted adapter for a few seconds.
        is_reloading = status == 404 and "does not exist" in said and SERVED_NAME.search(said)
        passing = response.is_success or status in (408, 409, 425, 429) or status >= 500 or is_reloading
        if not passing or _LASTING.search(response.text):
            raise Rejected(f"The model server at {self.name} refused the request ({status}: {said}).", status, said)
        return f"answered {status}: {said}"


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(f"--base-url must look like http://localhost:8000/v1, not {without_credentials(text)!r}.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        answer = response.json()
    except ValueError:
        return {}
    if isinstance(answer, list):  # Gemini wraps an error in a list, and some servers list models bare.
        return answer[0] if response.is_error and answer and isinstance(answer[0], dict) else {"data": answer}
    return answer if isinstance(answer, dict) else {}


def _error_text(answer: dict[str, Any]) -> str:
    error = answer.get("error") or answer
    return str(error.get("message") or error.get("detail") or "" if isinstance(error, dict) else error)


def _retry_after(response: httpx.Response) -> float:
    """Seconds, or an HTTP date."""
    value = response.headers.get("retry-after", "0")
    try:
        return float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0
