"""Sending one HTTP request with a limit on the time and the size of the whole reply."""

import asyncio
from collections.abc import Callable
from typing import Any

import httpx

_ABOUT_THE_WIRE = ("content-encoding", "content-length", "transfer-encoding")


class ReplyTooLarge(httpx.RequestError):
    """The body went past the limit, and was cut off there."""


async def send_bounded(
    client: httpx.AsyncClient,
    method: str,
    url: httpx.URL | str,
    *,
    seconds: float,
    max_bytes: int,
    on_chunk: Callable[[], None] = lambda: None,
    **request: Any,
) -> httpx.Response:
    """Return the response with its body read. httpx's own time-outs start again at each byte, and this one does not."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds), client.stream(method, url, **request) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                on_chunk()
                if len(body) > max_bytes:
                    raise ReplyTooLarge(f"a reply of over {max_bytes >> 20} MB")
    except TimeoutError:
        raise httpx.ReadTimeout(f"no whole reply within {seconds:g} s") from None
    headers = [(name, value) for name, value in response.headers.raw if name.decode().lower() not in _ABOUT_THE_WIRE]
    return httpx.Response(response.status_code, headers=headers, content=bytes(body), request=response.request)
