"""Reading a run that anyone may have written. Of its settings, only those that grant nothing are taken."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.store.best_of import BestOfRecord, read_best_of
from ctxagent.store.config import AgentConfig, ChecksConfig, Config, EnvironmentConfig
from ctxagent.store.config_sources import validated
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Briefing, End, Fold, Image, Reply, Start, Step
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

MAX_STORED_TIMEOUT = 1800
MAX_STORED_OUTPUT_CHARS = 1_000_000

_ENVIRONMENT_TAKEN = ("image", "setup", "setup_inputs", "python", "share", "variables", "services", "service_timeout")


class Session(NamedTuple):
    """What happened in one sandbox. A run has one more each time that it is resumed.

    `recorded` holds the agent's settings as the run states them, and `agent` those that the replay keeps to.
    """

    briefing: Briefing
    recorded: AgentConfig
    agent: AgentConfig
    environment: EnvironmentConfig
    checks: ChecksConfig
    events: list[Step | Fold]


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    start: Start
    sessions: list[Session]
    replies: list[Reply]
    end: End
    patch: bytes
    best_of: BestOfRecord | None

    @property
    def steps(self) -> list[Step]:
        return [event for session in self.sessions for event in session.events if isinstance(event, Step)]


def read_run(folder: Path, own: AgentConfig) -> StoredRun:
    """`own` is the reviewer's. A time limit that it sets wins."""
    trajectory = read_trajectory(folder)
    if trajectory.end is None:
        raise InputError(f"The run in {folder} has not ended, so it claims nothing yet. Its owner can resume it.")
    if not trajectory.events and trajectory.end.stop_reason == "submitted":
        raise InputError(f"{folder} holds the result of `ctxagent check`. Run that command yourself to confirm it.")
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
    patch = (folder / PATCH_NAME).read_bytes()
    return StoredRun(folder, trajectory.start, sessions, replies, trajectory.end, patch, read_best_of(folder))


def _session(briefing: Briefing, own: AgentConfig) -> Session:
    taken = {
        section: {key: value for key, value in stored_section(briefing, section).items() if key in keys}
        for section, keys in (
            ("agent", AgentConfig.model_fields),
            ("environment", _ENVIRONMENT_TAKEN),
            ("checks", ChecksConfig.model_fields),
        )
    }
    stored = validated(Config, taken, "the run's stored settings")
    is_set = "command_timeout" in own.model_fields_set
    limits = {
        "evidence": briefing.evidence,
        "command_timeout": own.command_timeout if is_set else min(stored.agent.command_timeout, MAX_STORED_TIMEOUT),
        "max_command_timeout": own.command_timeout
        if is_set
        else min(stored.agent.max_command_timeout, MAX_STORED_TIMEOUT),
        "max_output_chars": min(stored.agent.max_output_chars, MAX_STORED_OUTPUT_CHARS),
    }
    checks = updated(stored.checks, budget=min(stored.checks.budget, MAX_STORED_TIMEOUT))
    return Session(briefing, stored.agent, updated(stored.agent, **limits), stored.environment, checks, [])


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
