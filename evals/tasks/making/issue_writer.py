"""Issue text from a model. It sees the failure alone, never the code or the fix."""

import contextlib
from collections.abc import AsyncIterator

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.text import printable
from ctxagent.evals.tasks.making.issue_text import gives_away
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.listing import find_model
from ctxagent.store.config import ModelConfig
from ctxagent.store.task import Task

SHORTEST_ISSUE = 40

_REQUEST = """\
Below is a failing test of a project. Write the bug report that a user who met this fault would file: a title, a short \
example that shows it, what they expected and what happened. Keep names and values exact. Do not mention the test, \
guess at the cause or suggest a fix. Answer with the report alone.

"""


class IssueWriter:
    def __init__(self, endpoint: Endpoint, model: str, listener: Listener) -> None:
        self._endpoint = endpoint
        self._model = model
        self._listener = listener

    async def rewritten(self, task: Task) -> Task:
        """The task keeps the text from its failure if the model's is of no use."""
        text = await self._ask(_REQUEST + task.problem_statement)
        if len(text) >= SHORTEST_ISSUE and not gives_away(text, task.patch):
            return updated(task, problem_statement=text)
        self._listener(Notice(f"{task.instance_id} keeps its own text: the model's was cut short, or held the fix."))
        return task

    async def _ask(self, prompt: str) -> str:
        config = self._endpoint.config
        body = {"model": self._model, "messages": [{"role": "user", "content": prompt}]}
        sampling = config.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
        try:
            choice = (await self._endpoint.request("chat/completions", body | sampling | config.extra))["choices"][0]
            text = "" if choice.get("finish_reason") == "length" else choice["message"].get("content") or ""
            return printable(text.rpartition("</think>")[2].strip())
        except WindowExceeded:
            return ""
        except (LookupError, TypeError, AttributeError):
            raise ModelError(
                f"{self._endpoint.name} did not answer with a chat completion. Check --base-url."
            ) from None


@contextlib.asynccontextmanager
async def open_issue_writer(config: ModelConfig, listener: Listener) -> AsyncIterator[IssueWriter]:
    if not config.base_url:
        raise InputError("A model writes issues only through an endpoint. Add --base-url, or drop --model.")
    async with Endpoint(config, listener) as endpoint:
        yield IssueWriter(endpoint, (await find_model(endpoint)).name, listener)
