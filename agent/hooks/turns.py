"""Answering an agent's hook events: a prompt notes how the tree stands, and a stop checks what has changed since.

The rounds are counted here. The agents' own `stop_hook_active` holds no count, and Gemini CLI's is false again after
any tool call.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.hooks.agents import HookedAgent
from ctxagent.agent.hooks.baseline import (
    Baseline,
    Uncommitted,
    changed_paths,
    find_project,
    find_root,
    find_uncommitted,
    take_baseline,
)
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import CtxagentError, InputError, explained_os_errors
from ctxagent.common.files import locked, write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.leases import evict
from ctxagent.common.text import counted, one_line, printable

MAX_EVENT_BYTES = 64 << 20
SESSIONS_KEPT = 32
# Part of a session's key, so that a release never meets the state of another.
_STATE_VERSION = 1

FEEDBACK_OPENING = "ctxagent checked your change in a sandbox, and it does not pass."

Answer = dict[str, str]


class Turn(NamedTuple):
    """What is to be checked: the `paths` that may have changed between `baseline` and `now`."""

    baseline: Baseline
    copies_file: Path
    now: Uncommitted
    paths: list[str]


class Feedback(NamedTuple):
    """A verdict in words. `for_agent` is empty if the change passes."""

    headline: str
    for_user: str
    for_agent: str


CheckTurn = Callable[[Turn], Feedback | None]
"""Gives None if the turn turns out to have changed nothing."""


def answer_event(agent: HookedAgent, data: bytes, rounds: int, check: CheckTurn) -> Answer:
    """The reply to one event, which sends the agent back at most `rounds` times in a turn. This never raises."""
    try:
        with explained_os_errors():
            event = _read_event(data)
            name, folder = event["hook_event_name"], Path(event.get("cwd") or Path.cwd())
            if name not in (agent.prompt_event, agent.stop_event):
                return {}
            with _open_session(agent, event.get("session_id") or str(folder)) as session:
                if name == agent.stop_event:
                    return session.stop(folder, rounds, check)
                with contextlib.suppress(InputError):  # The stop meets the same problem, and reports it.
                    session.begin(folder, event.get("prompt"))
                return {}
    except Exception as error:  # Even a bug of ours must leave the agent free.
        return _no_verdict(error)


class _Session:
    """One conversation's state.

    A turn is open from its prompt until the agent is let go. A prompt within it keeps the baseline: Gemini CLI sends
    our own feedback as a prompt, and a turn that the user interrupts has no stop at which it could be checked.
    """

    def __init__(self, agent: HookedAgent, folder: Path) -> None:
        self._agent = agent
        self._file, self._copies_file = folder / "state.json", folder / "copies"
        try:
            stored = json.loads(self._file.read_bytes())
        except (FileNotFoundError, ValueError):
            stored = {}
        self._baseline = Baseline(*stored["baseline"]) if stored.get("baseline") else None
        self._is_open: bool = stored.get("is_open", False)
        self._rounds: int = stored.get("rounds", 0)
        self._refused_tree: str = stored.get("refused_tree", "")
        self._refusal = Feedback(*stored["refusal"]) if stored.get("refusal") else None
        self._reported: str = stored.get("reported", "")

    def save(self) -> None:
        names = ("baseline", "is_open", "rounds", "refused_tree", "refusal", "reported")
        write_atomically(self._file, json.dumps({name: getattr(self, f"_{name}") for name in names}).encode())

    def begin(self, folder: Path, prompt: object) -> None:
        if isinstance(prompt, str) and FEEDBACK_OPENING not in prompt:  # The user has interrupted the last turn.
            self._rounds = 0
        if not self._is_open:
            project = find_project(folder)
            self._rebase(project, find_uncommitted(project))
            self._is_open = True

    def stop(self, folder: Path, rounds: int, check: CheckTurn) -> Answer:
        was_sent_back, self._is_open, self._rounds = self._rounds, False, 0
        try:
            baseline, now = self._compare(folder)
            paths = changed_paths(baseline, self._copies_file, now)
        except InputError as error:  # It would be the same in every turn, so it is said once.
            is_news, self._reported, self._baseline = str(error) != self._reported, str(error), None
            return _no_verdict(error) if is_news else {}
        tree, feedback = digest_of_value(now), None
        try:
            if paths and was_sent_back and tree == self._refused_tree:
                feedback = self._refusal
            elif paths:
                feedback = check(Turn(baseline, self._copies_file, now, paths))
        except Exception as error:
            self._let_go(baseline, now)
            return _no_verdict(error)
        if feedback and feedback.for_agent and was_sent_back < rounds:
            self._baseline, self._is_open, self._rounds = baseline, True, was_sent_back + 1
            self._refused_tree, self._refusal = tree, feedback
            said = f"ctxagent: {feedback.headline}. Sent back, round {self._rounds} of {rounds}."
            return {"decision": self._agent.refusal, "reason": feedback.for_agent, "systemMessage": said}
        self._let_go(baseline, now)
        if not feedback:
            return {"systemMessage": "ctxagent: the agent has undone its change."} if was_sent_back else {}
        gave_up = f" The agent was let go after {counted(rounds, 'round')}." if feedback.for_agent and rounds else ""
        return {"systemMessage": f"ctxagent: {feedback.headline}.{gave_up}\n{feedback.for_user}"}

    def _compare(self, folder: Path) -> tuple[Baseline, Uncommitted]:
        """The baseline, and how the tree stands now. Where no prompt was seen, the baseline is the last commit."""
        if self._baseline and not _is_other_worktree(folder, Path(self._baseline.project)):
            return self._baseline, find_uncommitted(Path(self._baseline.project))
        now = find_uncommitted(project := find_project(folder))
        return take_baseline(project, Uncommitted(now.head, {}), self._copies_file), now

    def _let_go(self, baseline: Baseline, now: Uncommitted) -> None:
        # Another hook may send the agent back to work, and then the next stop has no prompt before it.
        self._refusal, self._reported = None, ""
        self._rebase(Path(baseline.project), now)

    def _rebase(self, project: Path, now: Uncommitted) -> None:
        earlier, self._baseline = self._baseline, None
        if earlier and (earlier.project, earlier.stamps) == (str(project), now.stamps):
            self._baseline = earlier.renewed(now.head)
        else:
            self._file.unlink(missing_ok=True)  # If this process is killed, no state may point into the new copies.
            self._baseline = take_baseline(project, now, self._copies_file)


@contextlib.contextmanager
def _open_session(agent: HookedAgent, name: str) -> Iterator[_Session]:
    """The state is saved before any answer is given, so a round that cannot be counted never holds the agent."""
    sessions = state_dir("cache", "hook-sessions")
    key = digest_of_value((agent.name, name, _STATE_VERSION), 24)
    is_new = not (sessions / key).exists()
    with locked(folder := state_dir("cache", "hook-sessions", key)):
        if is_new:
            evict(sessions, SESSIONS_KEPT)
        session = _Session(agent, folder)
        yield session
        session.save()


def _is_other_worktree(folder: Path, project: Path) -> bool:
    """Whether the agent has moved into a linked worktree since the prompt. After a mere `cd`, the project stays."""
    try:
        link = find_root(folder) / ".git"
    except InputError:
        return False
    return not project.is_relative_to(link.parent) and link.is_file() and b"/worktrees/" in link.read_bytes()


def _read_event(data: bytes) -> dict[str, Any]:
    try:
        event = json.loads(data) if len(data) <= MAX_EVENT_BYTES else None
    except (ValueError, RecursionError):
        event = None
    names = ("hook_event_name", "cwd", "session_id")
    if not isinstance(event, dict) or not event.get(names[0]) or any(_is_no_text(event.get(name)) for name in names):
        raise InputError("The hook was sent no event that it can read. Run `ctxagent hook install` again.")
    return event


def _is_no_text(value: object) -> bool:
    return not isinstance(value, str | None)


def _no_verdict(error: Exception) -> Answer:
    logging.getLogger(__name__).debug("The hook reached no verdict.", exc_info=error)
    cause = ("" if isinstance(error, CtxagentError) else f"{type(error).__name__}: ") + one_line(error, 1500)
    return {"systemMessage": printable(f"ctxagent: no verdict, so this turn is not checked. {cause}")}
