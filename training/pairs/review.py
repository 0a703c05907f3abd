"""The pairs that a verifier was unsure of. They wait beside the pairs file until someone decides."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.files import replacing, write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.records import updated
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store.images import kept_beside
from ctxagent.store.pair import ImagePair, Pair, couples_of
from ctxagent.training.pairs.mirroring import MirroredPair

ACCEPTED = "accepted in review"


def waiting_file(pairs_file: Path) -> Path:
    return pairs_file.with_name(f"{pairs_file.stem}.uncertain.jsonl")


def waiting_pairs(pairs_file: Path) -> Iterator[MirroredPair]:
    """Yield the mirrored pairs that wait for a decision."""
    if not pairs_file.is_file():
        raise InputError(f"There is no file {pairs_file}. Give the --out of a `ctxagent pairs` command.")
    if pairs_file.name.endswith(".uncertain.jsonl"):
        raise InputError(
            f"{pairs_file} holds the waiting pairs. Give the --out of a `ctxagent pairs` command, beside it."
        )
    if waiting_file(pairs_file).exists():
        yield from couples_of(_read(waiting_file(pairs_file)))


def decide(mirrored: MirroredPair, *, accept: bool) -> None:
    """Store a decision at once, so that it outlives an interruption, and mining the same runs again."""
    write_atomically(_decision_file(mirrored), b"accept" if accept else b"reject")


def decision(mirrored: MirroredPair) -> bool | None:
    file = _decision_file(mirrored)
    return {b"accept": True, b"reject": False}.get(file.read_bytes()) if file.exists() else None


def apply_decisions(pairs_file: Path) -> dict[str, int]:
    """Move accepted pairs into the file, and drop rejected ones. Doing it twice adds nothing twice."""
    counts = {"accepted": 0, "rejected": 0, "waiting": 0}
    if not any(True for _ in waiting_pairs(pairs_file)):
        return counts
    with replacing(waiting_file(pairs_file)) as waiting, replacing(pairs_file) as kept:
        ids = set()
        for pair in _read(pairs_file):
            ids.add(pair.id)
            kept.writelines(lines([pair], pairs_file))
        for mirrored in waiting_pairs(pairs_file):
            accepted = decision(mirrored)
            counts[{True: "accepted", False: "rejected", None: "waiting"}[accepted]] += len(mirrored)
            if accepted:
                new = (with_verdict(pair, ACCEPTED) for pair in mirrored if pair.id not in ids)
                kept.writelines(lines(new, pairs_file))
            elif accepted is None:
                waiting.writelines(lines(mirrored, pairs_file))
    if not counts["waiting"]:
        waiting_file(pairs_file).unlink()
    return counts


def with_verdict(pair: Pair, verdict: str) -> Pair:
    return updated(pair, verdict=verdict)


def lines(pairs: Iterable[Pair], pairs_file: Path | None = None) -> Iterator[str]:
    """Write pairs as ASCII lines, since many readers split at U+2028 too. Images are copied beside `pairs_file`."""
    for pair in pairs:
        if pairs_file and isinstance(pair, ImagePair):
            pair = pair.with_paths(lambda path: kept_beside(pairs_file, Path(path)))
        yield json.dumps(pair.model_dump()) + "\n"


def _read(file: Path) -> Iterator[Pair]:
    for pair in read_pairs(str(file)):
        if not isinstance(pair, Pair):
            raise InputError(f"{file} holds finished questions. Give the --out of a `ctxagent pairs` command.")
        yield pair


def _decision_file(mirrored: MirroredPair) -> Path:
    return state_dir("reviews") / digest_of_value(sorted(pair.id for pair in mirrored))
