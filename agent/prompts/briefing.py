"""What a model is told before its first turn. Training rebuilds runs with the same words."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from ctxagent.agent import prompts
from ctxagent.agent.history import History
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common import shell_text
from ctxagent.common.text import encodable
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import AgentConfig

_ENTRIES_NAMED, _ENTRIES_HINTED = 40, 6


def new_history(agent: AgentConfig) -> History:
    return History("", "", tool_specs(evidence=agent.evidence != "off", bash_only=agent.tools == "bash"))


def prompt_style(agent: AgentConfig, window: int | None) -> str:
    if agent.prompt != "auto":
        return agent.prompt
    return "brief" if window is not None and window <= prompts.SMALL_WINDOW else "full"


def instruct(history: History, agent: AgentConfig, window: int | None) -> None:
    style = prompt_style(agent, window)
    history.brief, history.examples = style != "full", style != "bare"
    template = "system" if style == "full" else f"system_{style}"
    history.system = prompts.render(template, evidence=agent.evidence != "off", timeout=agent.command_timeout)


def set_task(history: History, issue: str, snapshot: Snapshot, missing_images: Sequence[str] = ()) -> None:
    """Names every file of a small repository, and the top level of a large one."""
    entries = snapshot.paths
    if len(entries) > _ENTRIES_NAMED:
        entries = sorted({"".join(path.partition("/")[:2]) for path in entries if not path.startswith(".")})
    more = len(entries) > _ENTRIES_NAMED
    # A tiny model picks its file from this list, whatever the issue says.
    if history.brief and len(snapshot.paths) > _ENTRIES_NAMED and (hinted := _hinted_at(issue, snapshot)):
        entries, more = hinted, True
    history.task = encodable(
        prompts.render("task", issue=issue, entries=entries[:_ENTRIES_NAMED], more=more, missing=missing_images)
    )
    named = sorted(path for word in shell_text.words(issue) if (path := word.rstrip(".")) in snapshot)
    history.example_path = encodable((named or [min(snapshot.paths, key=len)])[0])


def _hinted_at(issue: str, snapshot: Snapshot) -> list[str]:
    """The files that are named like a word of the issue, or like the subject of a test in it."""
    stems = {stem for word in re.findall(r"\w+", issue) for stem in (word, word.removeprefix("test_"))}
    return sorted(path for path in snapshot.paths if PurePosixPath(path).stem in stems)[:_ENTRIES_HINTED]
