"""Runs inside vLLM, which may be in another environment, so it imports nothing of ours.

vLLM asks for its key under `/v1` alone, and also loads and unloads adapters under `/adapters`.
"""

import hmac
import os
from typing import Any

_OPEN = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._wanted = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "http" or scope["path"] in _OPEN or hmac.compare_digest(given, self._wanted):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})
