"""What every importer gives: a run, in terms that no harness is partial to."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ctxagent.common.digests import digest
from ctxagent.evals.tasks.splits import is_evaluation_task
from ctxagent.store.trajectory import CheckedCitation

Format = Literal[
    "ctxagent",
    "mini-swe-agent-1",
    "mini-swe-agent-2",
    "swe-agent",
    "swe-smith",
    "openhands",
    "atif",
    "chat",
    "codex",
    "gemini-cli",
    "claude-code",
]
Json = dict[str, Any]


@dataclass(slots=True)
class Action:
    """A tool call. `output` is the reply as the model saw it, and None if there was none.

    Only our own runs have `citations`. `edits` says that the call is known to edit the project's files.
    """

    tool: str
    arguments: Json
    id: str = ""
    output: str | None = None
    citations: list[CheckedCitation] = field(default_factory=list)
    edits: bool = False

    @property
    def typed(self) -> str:
        """All the text in its arguments."""
        return "\n".join(value for value in self.arguments.values() if isinstance(value, str))


@dataclass(slots=True)
class LoggedStep:
    """One turn of the model. `text` is its prose, and `note` what it was told next, other than a call's reply.

    `written` is the whole turn, where the harness has the model write its actions as text.
    """

    text: str
    actions: list[Action] = field(default_factory=list)
    note: str = ""
    written: str = ""
    reasoning: str = ""


@dataclass(slots=True)
class LoggedRun:
    """A run of any agent. What its log lacks is empty.

    `prompt` is the first message as it was sent, and `issue` the problem within it.
    """

    format: Format
    steps: list[LoggedStep]
    system: str = ""
    prompt: str = ""
    issue: str = ""
    patch: str = ""
    task: str = ""
    repo: str = ""
    commit: str = ""
    model: str = ""
    resolved: bool | None = None
    tools: list[Json] = field(default_factory=list)
    place: str = ""
    warning: str = ""
    """What was wrong with the log, though the rest of it could be read."""
    is_later_round: bool = False

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step.actions]

    @property
    def evaluation(self) -> bool:
        return is_evaluation_task(self.task, self.repo)

    @property
    def digest(self) -> str:
        """The same for a copy of the run, wherever it is kept."""
        parts = [self.issue, self.patch, *(step.text for step in self.steps), *(a.typed for a in self.actions)]
        return digest("\0".join(parts).encode(errors="replace"), 16)


class Skipped(NamedTuple):
    """A file or row that gave no run, or not all of one."""

    place: str
    reason: str
