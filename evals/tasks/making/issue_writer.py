"""Issue text from a model. It sees the failure alone, never the code or the fix."""

import contextlib
import re
from collections.abc import AsyncIterator, Collection

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.evals.tasks.making.issue_text import gives_away, names_function
from ctxagent.models.chat import ChatModel
from ctxagent.models.connect import open_chat
from ctxagent.models.errors import WindowExceeded
from ctxagent.store.config import ModelConfig
from ctxagent.store.task import Task

SHORTEST_ISSUE = 40

_REQUEST = """\
Below is a terse bug report about a software project. Rewrite it as a user who met this fault would file it: a title, \
what they did, what they expected and what happened. Keep every input, value and piece of code exactly as it is. Add \
no name of a function or a file, and do not guess at the cause or suggest a fix. Answer with the report alone.

"""
_LITERAL = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|(?<![\w.])(\d+(?:\.\d+)?)(?![\w.])""")


class IssueWriter:
    def __init__(self, model: ChatModel, listener: Listener) -> None:
        self._model = model
        self._listener = listener

    async def rewritten(self, task: Task, functions: Collection[str] = ()) -> Task:
        """Give a task the model's issue text, unless that loses an input, names one of `functions` or the fix."""
        own = task.problem_statement
        if redact_secrets(own) != own:  # The model's text would have to repeat the secret, which it must not be sent.
            return task
        text = await self._ask(_REQUEST + own)
        is_complete = len(text) >= SHORTEST_ISSUE and all(value in text for value in _values_in(own))
        names_it = names_function(text, functions) and not names_function(own, functions)
        if is_complete and not names_it and not gives_away(text, task.patch):
            return updated(task, problem_statement=text)
        self._listener(Notice(f"{task.instance_id} keeps its own text: the model's lost an input, or told too much."))
        return task

    async def _ask(self, prompt: str) -> str:
        try:
            return (await self._model.ask(prompt)).answer
        except WindowExceeded:
            return ""


def _values_in(issue: str) -> set[str]:
    """Find the strings and numbers in an issue's code, apart from the line numbers of a traceback."""
    code = "\n".join(match[2] for match in re.finditer(r"(`+)(.+?)\1", issue, re.DOTALL))
    return {"".join(groups) for groups in _LITERAL.findall(re.sub(r'(?m)^ *File ".*', "", code))}


@contextlib.asynccontextmanager
async def open_issue_writer(config: ModelConfig, listener: Listener) -> AsyncIterator[IssueWriter]:
    if not config.base_url:
        raise InputError("A model writes issues only through an endpoint. Add --base-url, or drop --model.")
    async with open_chat(config, listener) as model:
        yield IssueWriter(model, listener)
