"""Keeping what a judge is scored on out of what it learns from."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ctxagent.store.errors import InputError
from ctxagent.store.judge_data import Row


def refuse_evaluation(name: str) -> InputError:
    return InputError(
        f"The item {name} comes from an evaluation set. A judge that trains on it cannot be scored on it. "
        "Leave it out, or pass --allow-evaluation."
    )


def trainable(rows: Iterable[Row], left_out: Counter[str], *, allow_evaluation: bool) -> Iterator[Row]:
    """A row with a length bucket and no split is one of Long-RewardBench's own."""
    for row in rows:
        if row.split not in (None, "train"):
            left_out["items of a held-out split"] += 1
        elif (row.evaluation or (row.ctx_length_for_length and not row.split)) and not allow_evaluation:
            raise refuse_evaluation(row.id)
        else:
            yield row
