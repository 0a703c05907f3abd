"""Finding out which hunks a proof needs, by leaving each one out."""

import contextlib
import time
from collections import defaultdict

from ctxagent.agent.proof.prove import Experiment
from ctxagent.agent.proof.split import Piece, SplitPatch
from ctxagent.sandbox.shell import FileOperationError
from ctxagent.store.trajectory import HunkSupport, Support

_MOST_RUNS = 60
_FEW_HUNKS = 2


async def needed_pieces(experiment: Experiment, seed: int, seconds: float) -> dict[Piece, bool]:
    """Whether the proof fails without each piece of the fix alone, for as many as can be tried in `seconds`."""
    fix, deadline = experiment.patch.fix, time.monotonic() + seconds
    if len(fix) == 1:
        return {fix[0]: True}
    by_file = defaultdict(list)
    for piece in fix:
        by_file[piece.path].append(piece)
    # If the proof does without a whole file, one run settles all of its hunks.
    waiting = [group for pieces in by_file.values() for group in _groups(pieces, len(fix))]
    needed: dict[Piece, bool] = {}
    for _ in range(_MOST_RUNS):
        if not waiting or (left := deadline - time.monotonic()) <= 0:
            break
        group, timeout = waiting.pop(0), min(left, experiment.claim.timeout)
        with contextlib.suppress(FileOperationError):  # Half of a move from a folder to a file cannot be written.
            fails = (await experiment.run(experiment.files(group), seed, timeout)).exit_code != 0
            if fails and len(group) > 1:
                waiting += [[piece] for piece in group]
            elif not fails or time.monotonic() < deadline:
                needed |= dict.fromkeys(group, fails)
    return needed


def hunk_records(patch: SplitPatch, needed: dict[Piece, bool], *, is_proven: bool) -> list[HunkSupport]:
    """Say what stands behind each piece. Without a proof that holds, there is nothing to say of the fix's."""

    def support(piece: Piece) -> Support:
        if piece.role != "fix":
            return piece.role
        return "untried" if piece not in needed else "needed" if needed[piece] else "not_exercised"

    pieces = (piece for piece in patch.pieces if is_proven or piece.role != "fix")
    return [HunkSupport(path=piece.path, line=piece.line, support=support(piece)) for piece in pieces]


def _groups(pieces: list[Piece], total: int) -> list[list[Piece]]:
    return [pieces] if _FEW_HUNKS < len(pieces) < total else [[piece] for piece in pieces]
