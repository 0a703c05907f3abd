"""Writing pairs to a file, past a verifier if there is one. The file is replaced only once all is done."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Protocol

from ctxagent.common.errors import InputError
from ctxagent.common.files import replacing
from ctxagent.common.pool import run_pool
from ctxagent.evals.rows import read_rows
from ctxagent.training.pairs import review
from ctxagent.training.pairs.cached_chat import CachedChat
from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.mirroring import MirroredPair
from ctxagent.training.pairs.verifier import FROM_BEST, Label, judge

NOT_INVALID = Filter("not invalid (model-labelled)", "couples", "The verifier, or a review, rejected every pair.")
CERTAIN = Filter("not uncertain (model-labelled)", "couples", "Decide on them with `ctxagent pairs review`.")

_BATCH = 64
_REQUESTS_AT_ONCE = 8


class PairSource(Protocol):
    funnel: Funnel

    def mirrored_pairs(self) -> Iterator[MirroredPair]:
        """Yield all that the source makes."""


@dataclass
class SavedPairs:
    """How many pairs were saved. The `uncertain` ones wait for review, and are not among `pairs`."""

    pairs: int = 0
    uncertain: int = 0
    evaluation: int = 0
    splits: Counter[str] = field(default_factory=Counter)


class _NothingToSave(Exception):
    pass


async def save_pairs(source: PairSource, out: Path, verifier: CachedChat | None = None) -> SavedPairs:
    """Write the source's pairs to `out`. If there are none at all, an earlier file is left as it is."""
    check_out(out)
    saved, waiting_file = SavedPairs(), review.waiting_file(out)
    try:
        with replacing(waiting_file) as waiting, replacing(out) as kept:
            for batch in _batches(source):
                labels: list[Label] = await _verify(batch, verifier) if verifier else ["valid"] * len(batch)
                for mirrored, label in zip(batch, labels, strict=True):
                    if verifier and not source.funnel.passes(NOT_INVALID, label != "invalid"):
                        continue
                    if verifier and not source.funnel.passes(CERTAIN, label == "valid"):
                        waiting.writelines(review.lines(mirrored, out))
                        saved.uncertain += len(mirrored)
                        continue
                    kept.writelines(review.lines(mirrored, out))
                    saved.pairs += len(mirrored)
                    saved.evaluation += sum(pair.evaluation for pair in mirrored)
                    saved.splits.update(pair.split for pair in mirrored)
            if not saved.pairs and not saved.uncertain:
                raise _NothingToSave
    except _NothingToSave:
        return saved
    if not saved.uncertain:
        waiting_file.unlink()
    return saved


def _batches(source: PairSource) -> Iterator[list[MirroredPair]]:
    mirrored_pairs = source.mirrored_pairs()
    while batch := list(islice(mirrored_pairs, _BATCH)):
        yield batch


def check_out(out: Path) -> None:
    """Refuse an `out` that holds anything but pairs, since it will be replaced."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Give a file, as in `--out pairs.jsonl`.")
    if out.exists() and out.stat().st_size:
        first = next(read_rows(str(out.absolute())), None)
        if first and not {"query", "answer", "supporting", "near_miss"} <= set(first.fields):
            raise InputError(f"--out {out} holds something other than pairs. Choose another file.")


async def _verify(batch: list[MirroredPair], verifier: CachedChat) -> list[Label]:
    """Label each mirrored pair with the worse of its two verdicts, and put the verdicts into `batch`."""
    labels: list[Label] = ["valid"] * len(batch)

    async def verify(index: int) -> None:
        mirrored = batch[index]
        if (accepted := review.decision(mirrored)) is not None:
            labels[index] = "valid" if accepted else "invalid"
            batch[index] = [review.with_verdict(pair, review.ACCEPTED) for pair in mirrored]
            return
        verdicts = [await judge(pair, verifier) for pair in mirrored]
        labels[index] = max((verdict.label for verdict in verdicts), key=FROM_BEST.index)
        batch[index] = [
            review.with_verdict(pair, f"{label} (model-labelled by {verifier.model}): {reason}")
            for pair, (label, reason) in zip(mirrored, verdicts, strict=True)
        ]

    await run_pool(range(len(batch)), verify, _REQUESTS_AT_ONCE)
    return labels
