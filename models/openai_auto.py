"""Choosing between OpenAI's two APIs, when `model.api` leaves that open."""

import re

from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notice
from ctxagent.models.chat import ChatRequest, Completion
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import ImagesRejected, Rejected, UnknownModel
from ctxagent.models.listing import ServedModel
from ctxagent.models.openai_chat import OpenAIChat, is_openai
from ctxagent.models.openai_responses import OpenAIResponses

_POINTS_TO_RESPONSES = re.compile(r"/responses\b|responses (api|endpoint)", re.IGNORECASE)


class _ResponsesNeeded(Rejected):
    """The server takes this request only through the Responses API."""


class OpenAIAuto(OpenAIChat):
    """OpenAI's and Azure's hosts get calls with tools through Responses, which alone keeps a model's reasoning.

    Any other request begins on `/chat/completions`. Either route gives way to the other if it refuses the first one.
    """

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        super().__init__(endpoint, served)
        self._responses = OpenAIResponses(endpoint, served)
        self._needs_responses = False
        self._tries_responses = is_openai(endpoint.url.host)
        if self._tries_responses:
            self.kind = self._responses.kind

    async def complete(self, request: ChatRequest) -> Completion:
        if self._needs_responses:
            return await self._responses.complete(request)
        if self._tries_responses and request.tools:
            try:
                return await self._responses.complete(request)
            except (Rejected, UnknownModel) as error:
                is_about_the_route = isinstance(error, UnknownModel) or error.status in (400, 405, 422)
                if self._responses.has_answered or isinstance(error, ImagesRejected) or not is_about_the_route:
                    raise
                self._tries_responses = False
                self.endpoint.notify(Notice(f"Chat completions are used, which keep no reasoning. {error}"))
        try:
            return await super().complete(request)
        except _ResponsesNeeded:
            self._needs_responses = True
            self.endpoint.notify(Notice(f"{self.name} needs the Responses API, so that is used."))
            return await self._responses.complete(request)

    def explain(self, error: Rejected, request: ChatRequest) -> ModelError:
        if _POINTS_TO_RESPONSES.search(error.said):
            return _ResponsesNeeded(str(error), error.status, error.said)
        return super().explain(error, request)
