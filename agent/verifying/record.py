"""Reading a run that anyone may have written. Of its settings, only those that grant nothing are taken."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.store.config import AgentConfig, Config, EnvironmentConfig
from ctxagent.store.config_sources import validated
from ctxagent.store.contest import attempt_folder, read_contest
from ctxagent.store.errors import InputError
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Briefing, End, Fold, Image, Reply, Start, Step
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

MAX_STORED_TIMEOUT = 1800
MAX_STORED_OUTPUT_CHARS = 1_000_000

_TAKEN = {
    "agent": ("tools", "redact", "max_output_chars", "command_timeout"),
    "environment": ("image", "setup", "setup_inputs", "python", "share"),
}


class Session(NamedTuple):
    """What happened in one sandbox. A run has one more each time that it is resumed."""

    briefing: Briefing
    agent: AgentConfig
    environment: EnvironmentConfig
    events: list[Step | Fold]


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    start: Start
    sessions: list[Session]
    replies: list[Reply]
    end: End
    patch: bytes


def read_run(folder: Path, own: AgentConfig) -> StoredRun:
    """`own` is the reviewer's. A time limit that it sets wins."""
    trajectory = read_trajectory(folder)
    if trajectory.end is None:
        raise InputError(f"The run in {folder} has not ended, so it claims nothing yet. Its owner can resume it.")
    if not trajectory.events or not isinstance(trajectory.events[0], Briefing):
        raise InputError(f"The run in {folder} ended before the model was asked anything. There is nothing to verify.")
    if not (folder / PATCH_NAME).is_file():
        raise InputError(f"{folder} has no {PATCH_NAME}. Put the run's patch beside its trajectory.")
    sessions: list[Session] = []
    for event in trajectory.events:
        if isinstance(event, Briefing):
            sessions.append(_session(event, own))
        else:
            sessions[-1].events.append(event)
    replies = [reply for step in trajectory.steps for reply in step.replies]
    crops = [cited.crop for reply in replies for cited in reply.citations]
    for image in filter(None, [*trajectory.start.images, *(reply.image for reply in replies), *crops]):
        _check_image(image, folder)
    return StoredRun(folder, trajectory.start, sessions, replies, trajectory.end, (folder / PATCH_NAME).read_bytes())


def impossibility(run: StoredRun) -> str | None:
    """What the record holds that no run writes. Such a record cannot be followed."""
    if len({session.briefing.evidence for session in run.sessions}) > 1:
        return "The gate's mode changes midway."
    if any(reply.final for reply in run.replies[:-1]):
        return "Calls follow the submission that ended the run."
    known: set[str] = set()
    for event in (event for session in run.sessions for event in session.events):
        if isinstance(event, Fold):
            if not known.issuperset(event.folded):
                return "A fold names a reply that had not been given."
        elif len(event.replies) > len(event.turn.calls):
            return f"Step {event.number} has more replies than calls."
        else:
            for reply in event.replies:
                if reply.id != f"o{len(known) + 1}":
                    return f"The replies are out of order from o{len(known) + 1} on, or some were removed."
                known.add(reply.id)
    return _false_winner(run.folder)


def _false_winner(folder: Path) -> str | None:
    contest = read_contest(folder)
    if contest is None or contest.winner is None:
        return None
    for name in (TRAJECTORY_NAME, PATCH_NAME):
        original = attempt_folder(folder, contest.winner) / name
        if original.is_file() and original.read_bytes() != (folder / name).read_bytes():
            return f"{name} is not that of attempt {contest.winner}, the winner."
    return None


def _session(briefing: Briefing, own: AgentConfig) -> Session:
    taken = {
        section: {key: value for key, value in stored_section(briefing, section).items() if key in keys}
        for section, keys in _TAKEN.items()
    }
    stored = validated(Config, taken, "the run's stored settings")
    is_set = "command_timeout" in own.model_fields_set
    limits = {
        "evidence": briefing.evidence,
        "command_timeout": own.command_timeout if is_set else min(stored.agent.command_timeout, MAX_STORED_TIMEOUT),
        "max_output_chars": min(stored.agent.max_output_chars, MAX_STORED_OUTPUT_CHARS),
    }
    return Session(briefing, stored.agent.model_copy(update=limits), stored.environment, [])


def stored_section(briefing: Briefing, name: str) -> dict[str, Any]:
    section = briefing.config.get(name)
    return section if isinstance(section, dict) else {}


def _check_image(image: Image, folder: Path) -> None:
    """The gate goes by the stored size, and would cut a region from outside the picture."""
    try:
        is_whole = picture_of(image).size == (image.width, image.height)
    except (ValueError, InputError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{folder / TRAJECTORY_NAME} holds a damaged image. Get the run again from its owner.")
