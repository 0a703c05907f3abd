"""Issue text from a model. It sees the failure alone, never the code or the fix."""

import contextlib
from collections.abc import AsyncIterator

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.issue_text import gives_away
from ctxagent.models.chat import ChatModel
from ctxagent.models.connect import open_chat
from ctxagent.models.errors import WindowExceeded
from ctxagent.store.config import ModelConfig
from ctxagent.store.task import Task

SHORTEST_ISSUE = 40

_REQUEST = """\
Below is a failing test of a project. Write the bug report that a user who met this fault would file: a title, a short \
example that shows it, what they expected and what happened. Keep names and values exact. Do not mention the test, \
guess at the cause or suggest a fix. Answer with the report alone.

"""


class IssueWriter:
    def __init__(self, model: ChatModel, listener: Listener) -> None:
        self._model = model
        self._listener = listener

    async def rewritten(self, task: Task) -> Task:
        """Give a task the model's issue text. It keeps the text from its failure if the model's is of no use."""
        text = await self._ask(_REQUEST + task.problem_statement)
        if len(text) >= SHORTEST_ISSUE and not gives_away(text, task.patch):
            return updated(task, problem_statement=text)
        self._listener(Notice(f"{task.instance_id} keeps its own text: the model's was cut short, or held the fix."))
        return task

    async def _ask(self, prompt: str) -> str:
        try:
            return (await self._model.ask(prompt)).answer
        except WindowExceeded:
            return ""


@contextlib.asynccontextmanager
async def open_issue_writer(config: ModelConfig, listener: Listener) -> AsyncIterator[IssueWriter]:
    if not config.base_url:
        raise InputError("A model writes issues only through an endpoint. Add --base-url, or drop --model.")
    async with open_chat(config, listener) as model:
        yield IssueWriter(model, listener)
