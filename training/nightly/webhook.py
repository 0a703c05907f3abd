"""Telling a monitor how the night ended. `text` is what Slack and its likes show."""

import asyncio
from typing import Any

import httpx

from ctxagent.agent.events import Listener
from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import Notice
from ctxagent.common.http import send_bounded
from ctxagent.common.text import encodable, shortened
from ctxagent.store.night import Night
from ctxagent.store.secrets import redactor_for
from ctxagent.training.nightly.settings import NightSettings

_TRIES = 3


async def report_night(settings: NightSettings, night: Night, listener: Listener) -> None:
    fields = night.model_dump(mode="json", include={"number", "decision", "candidate", "comparisons"})
    await _post(settings, f"ctxagent night {night.number}: {night.decision}. {night.reason}", fields, listener)


async def report_failure(settings: NightSettings, error: Exception, listener: Listener) -> None:
    fields = {"decision": None, "exit_code": error.exit_code if isinstance(error, CtxagentError) else 1}
    await _post(settings, f"ctxagent nightly failed. {described(error)}", fields, listener)


def described(error: Exception) -> str:
    return str(error) if isinstance(error, CtxagentError) else f"A bug in ctxagent: {error!r}"


async def _post(settings: NightSettings, text: str, fields: dict[str, Any], listener: Listener) -> None:
    """Post to the webhook. A failure is only a warning, and that does not show the URL, which is a secret."""
    if not settings.nightly.webhook:
        return
    redactor = redactor_for(settings)
    text, fields = shortened(redactor.for_publishing(encodable(text)), 1500), redactor.json_for_publishing(fields)
    # In chat, `<!channel>` from a test's output would call everyone.
    body = {"version": 1, "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"), **fields}
    url = settings.nightly.webhook.get_secret_value()
    async with httpx.AsyncClient(timeout=None) as client:
        for attempt in range(_TRIES):
            await asyncio.sleep(attempt)
            try:
                response = await send_bounded(client, "POST", url, seconds=10, max_bytes=1 << 20, json=body)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                problem = f"could not be reached ({type(error).__name__})"
                continue
            if response.is_success:
                return
            problem = f"answered {response.status_code}"
    listener(Notice(f"Warning: the webhook {problem}. Check its URL."))
