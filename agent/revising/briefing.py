"""What the model is told in a later round. It follows the task prompt, which is the same as in the first round."""

from collections.abc import Callable
from typing import NamedTuple

from ctxagent.agent import prompts
from ctxagent.agent.gate.citations import PATCH, REQUEST
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.prompts.briefing import TaskPrompt
from ctxagent.common.diffs import read_patch
from ctxagent.common.text import encodable, shortened, some_of
from ctxagent.sandbox.output import shorten
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.config import AgentConfig

_EARLIER_REQUEST_CHARS = 4000
_PATHS_NAMED = 40


class RoundPrompt(NamedTuple):
    """`sources` holds each part of the `text` that can be cited, by its name. A first round has neither."""

    text: str
    sources: dict[str, str]

    def after(self, task: TaskPrompt) -> TaskPrompt:
        return task._replace(text=f"{task.text}\n\n{self.text}") if self.text else task


def round_prompt(gate: Gate, agent: AgentConfig, limit: int, hide: Callable[[str], str]) -> RoundPrompt:
    """Describe the round that `gate` began with. The patch so far gets `limit` characters, as one reply does."""
    if not (revision := gate.revision):
        return RoundPrompt("", {})
    changes = gate.tracker.inherited()
    patch = shorten(hide(_readable(make_patch(changes))), limit)
    sources = {
        f"round{each.number}.{REQUEST}": shortened(hide(each.request), _EARLIER_REQUEST_CHARS)
        for each in revision.earlier
        if each.request
    }
    sources |= {REQUEST: hide(revision.request)} | ({PATCH: patch.text} if changes else {})
    text = prompts.render(
        "revision",
        revision=revision,
        sources={PATCH: "", **sources},
        is_cut=bool(patch.missing),
        paths=some_of([change.path for change in changes], _PATHS_NAMED),
        hide=hide,
        evidence=agent.evidence != "off",
        kind=agent.kind,
    )
    return RoundPrompt(encodable(text), sources)


def _readable(patch: bytes) -> str:
    """The patch without the encoded content of binary files."""
    files = (file.text.partition("\nGIT binary patch\n") for file in read_patch(patch))
    return encodable(
        "".join(text + ("\nBinary files differ\n" if binary else "") for text, binary, _ in files)
    ).rstrip()
