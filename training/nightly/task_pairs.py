"""Pairs from tasks alone, for nights whose runs give too few: the broken code, against that of a neighbouring task.

Matching names solves them, so they only ever make up the number.
"""

import hashlib
from collections.abc import Iterable, Iterator

from ctxagent.store.pair import Pair, Provenance
from ctxagent.store.secrets import redact_secrets
from ctxagent.store.task import Task
from ctxagent.store.text import encodable, shortened
from ctxagent.training.pairs.fix import Fix

_CHARACTERS_PER_PART = 600


def task_pairs(tasks: Iterable[Task]) -> Iterator[Pair]:
    """Two mirrored pairs at a time, and each function once."""
    one_each = {(task.repo, task.origin.function): task for task in tasks if task.origin and Fix.of(task.patch).hunks}
    ordered = [one_each[key] for key in sorted(one_each)]
    for first, second in zip(ordered[::2], ordered[1::2], strict=False):
        couple = hashlib.sha256(ascii((first.instance_id, second.instance_id)).encode()).hexdigest()[:16]
        if _broken_code(first) != _broken_code(second):
            yield _pair(f"{couple}-1", first, second)
            yield _pair(f"{couple}-2", second, first)


def _pair(name: str, task: Task, other: Task) -> Pair:
    assert task.origin
    fix = Fix.of(task.patch)
    return Pair(
        id=name,
        kind="task",
        query=_part(task.problem_statement),
        answer=_part("\n".join(fix.lines("+")) or "Remove: " + "\n".join(fix.lines("-"))),
        supporting=_broken_code(task),
        near_miss=_broken_code(other),
        supporting_from=Provenance(repo=task.repo, task=task.instance_id),
        near_miss_from=Provenance(repo=other.repo, task=other.instance_id),
        split=task.origin.split,
    )


def _broken_code(task: Task) -> str:
    return _part("\n".join(line[1:] for hunk in Fix.of(task.patch).hunks for line in hunk.trimmed(3) if line[0] != "+"))


def _part(text: str) -> str:
    return shortened(redact_secrets(encodable(text)), _CHARACTERS_PER_PART)
