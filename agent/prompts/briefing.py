"""What a model is told before its first turn. Training rebuilds runs with the same words."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ctxagent.agent import prompts
from ctxagent.agent.history import History
from ctxagent.agent.prompts.instructions import Instructions
from ctxagent.agent.tools.specs import ToolSpec, tool_specs
from ctxagent.common import shell_text
from ctxagent.common.text import encodable, printable, shortened
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import AgentConfig
from ctxagent.store.trajectory import Image

_ENTRIES_NAMED, _ENTRIES_HINTED = 40, 6
_LONGEST_COMMAND = 600


class TaskPrompt(NamedTuple):
    """The first user message. A small model copies the examples in its prompt, so they name a real `example_path`."""

    text: str
    example_path: str = "README.md"


class Project(NamedTuple):
    """What a colleague would be told of the project. `hide` takes the secrets out of it."""

    tests: Sequence[str]
    required: Sequence[str]
    has_history: bool
    hide: Callable[[str], str]


def new_history(
    agent: AgentConfig,
    window: int | None,
    task: TaskPrompt,
    *,
    images: Sequence[Image] = (),
    draw: int = 0,
    temperature: float | None = None,
) -> History:
    """Begin the conversation for a model whose context holds `window` tokens."""
    style = prompt_style(agent, window)
    template = "system" if style == "full" else f"system_{style}"
    return History(
        system=prompts.render(
            template,
            evidence=agent.evidence != "off",
            kind=agent.kind,
            timeout=agent.command_timeout,
            max_timeout=agent.max_command_timeout,
        ),
        task=task.text,
        tools=offered_tools(agent),
        brief=style != "full",
        examples=style != "bare",
        example_path=task.example_path,
        draw=draw,
        temperature=temperature,
        images=list(images),
    )


def offered_tools(agent: AgentConfig) -> list[ToolSpec]:
    return tool_specs(
        evidence=agent.evidence != "off",
        bash_only=agent.tools == "bash",
        proof=agent.kind == "fix",
        basic=agent.prompt == "bare",
        terse=agent.prompt == "bare",
    )


def output_limit(agent: AgentConfig, window: int | None) -> int:
    """At about three characters a token, one reply takes at most a sixth of the window."""
    return min(agent.max_output_chars, window // 2) if window else agent.max_output_chars


def instructions_for(
    agent: AgentConfig, limit: int, snapshot: Snapshot, hide: Callable[[str], str]
) -> Instructions | None:
    """Give the instructions as much room as one reply has, or a quarter of that in a small window."""
    max_chars = limit // 4 if limit <= prompts.SMALL_WINDOW // 2 else limit
    return None if agent.prompt == "bare" else Instructions(snapshot, max_chars, hide)


def prompt_style(agent: AgentConfig, window: int | None) -> str:
    if agent.prompt != "auto":
        return agent.prompt
    return "brief" if window is not None and window <= prompts.SMALL_WINDOW else "full"


def task_prompt(
    agent: AgentConfig,
    window: int | None,
    issue: str,
    snapshot: Snapshot,
    missing_images: Sequence[str] = (),
    project: Project | None = None,
) -> TaskPrompt:
    """State the issue, and name every file of a small repository or the top level of a large one.

    What is known of the `project` comes first. It is part of this prompt so that training keeps it as it was.
    """
    entries = snapshot.paths
    is_large = len(entries) > _ENTRIES_NAMED
    if is_large:
        entries = sorted({"".join(path.partition("/")[:2]) for path in entries if not path.startswith(".")})
    more = len(entries) > _ENTRIES_NAMED
    # A tiny model picks its file from this list, whatever the issue says.
    if is_large and prompt_style(agent, window) != "full" and (hinted := _hinted_at(issue, snapshot)):
        entries, more = hinted, True
    text = prompts.render("task", issue=issue, entries=entries[:_ENTRIES_NAMED], more=more, missing=missing_images)
    if project and agent.prompt != "bare":
        text = f"{_describe(project, agent, window, snapshot)}\n\n{text}"
    named = sorted(path for word in shell_text.words(issue) if (path := word.rstrip(".")) in snapshot)
    return TaskPrompt(encodable(text), encodable(named[0] if named else min(snapshot.paths, key=len)))


def _describe(project: Project, agent: AgentConfig, window: int | None, snapshot: Snapshot) -> str:
    def shown(commands: Sequence[str]) -> list[str]:
        return [shortened(printable(project.hide(command.strip())), _LONGEST_COMMAND) for command in commands]

    limit = output_limit(agent, window)
    instructions = instructions_for(agent, limit, snapshot, project.hide)
    return prompts.render(
        "project",
        full=prompt_style(agent, window) == "full",
        instructions=instructions and instructions.at_the_root(),
        tests=shown(project.tests),
        required=shown(project.required),
        has_history=project.has_history,
        output_limit=limit,
    )


def _hinted_at(issue: str, snapshot: Snapshot) -> list[str]:
    """The files that are named like a word of the issue, or like the subject of a test in it."""
    stems = {stem for word in re.findall(r"\w+", issue) for stem in (word, word.removeprefix("test_"))}
    return sorted(path for path in snapshot.paths if PurePosixPath(path).stem in stems)[:_ENTRIES_HINTED]
