"""Going on from a finished run, whose folder is only read."""

from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.episode import Episode
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.revising.inheritance import next_round
from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME, round_folder
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.best_of import read_best_of
from ctxagent.store.config import AgentConfig
from ctxagent.store.trajectory import End, Revision
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory


@dataclass(frozen=True)
class LastRound:
    """A run that has ended. Of several attempts, it is the winner."""

    folder: Path
    trajectory: Trajectory
    end: End
    patch: bytes

    @classmethod
    def read(cls, folder: Path) -> "LastRound":
        unfinished = InputError(
            f"The run in {folder} has not ended. Finish it with `ctxagent solve --resume {folder}`, then revise it."
        )
        if (best_of := read_best_of(folder)) and best_of.decided_by in (None, "interrupted"):
            raise unfinished
        trajectory = read_trajectory(folder)
        if not (end := trajectory.end) or end.stop_reason in ("error", "interrupted"):
            raise unfinished
        if not trajectory.briefing:
            raise InputError(
                f"{folder} holds the result of `ctxagent check`, which has no issue. Give that change's pull request, "
                "or use `ctxagent solve` on its checkout."
            )
        file = folder / PATCH_NAME
        if not file.is_file() or end.patch_sha256 not in (None, digest(patch := file.read_bytes())):
            raise InputError(
                f"{file} is missing, or is not the patch that the run made. Restore it. To go on from your own "
                "version, apply that and use `ctxagent solve`."
            )
        return cls(folder, trajectory, end, patch)

    def followed_by(self, request: str, base: Snapshot) -> Revision:
        """Rebuild this round's files from its records, and describe the round that begins with them."""
        start = self.trajectory.start
        episode = Episode(Gate(base, "", "off", revision=start.revision), AgentConfig())
        episode.replay(self.trajectory.events)
        changes = episode.gate.tracker.patch()
        if all(make_patch(changes, show_moves=show_moves) != self.patch for show_moves in (True, False)):
            raise InputError(f"The steps of the run in {self.folder} do not give its patch. Get the run again, whole.")
        return next_round(self.trajectory, self.end, episode.gate, self.patch, str(self.folder), request)

    def copy_rounds_into(self, run: Path, revision: Revision) -> None:
        """Give the new run a copy of every round so far, so that it verifies wherever it is sent."""
        for earlier in revision.earlier:
            source = self.folder if earlier is revision.earlier[-1] else round_folder(self.folder, earlier.number)
            for name in (TRAJECTORY_NAME, PATCH_NAME, INTERDIFF_NAME):
                if (source / name).is_file():
                    target = make_private_folder(round_folder(run, earlier.number))
                    write_atomically(target / name, (source / name).read_bytes())
