"""The little that is kept of each run while all are read. Couples are chosen from this alone."""

import hashlib
import re
import sys
import zlib
from dataclasses import dataclass

from ctxagent.evals.importing.record import LoggedRun
from ctxagent.evals.rows import read_rows
from ctxagent.store.errors import InputError
from ctxagent.store.pair import Split
from ctxagent.training.pairs.fix import Fix

_SKETCH_BITS = 4096
_WORD = re.compile(r"[a-z]{4,}")
_COMMON = frozenset(
    "about also been being description does from have here into like only other should some than that their them "  # noqa: SIM905
    "then there these they this using what when where which while will with would".split()
)


@dataclass(frozen=True, slots=True)
class TaskFacts:
    """What a task file knows that a log may not."""

    repo: str = ""
    commit: str = ""
    split: Split | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """`source` and `number` find the run again. `issue` and `fix` are digests, and empty if it has none."""

    source: str
    number: int
    task: str
    repo: str
    commit: str
    split: Split | None
    resolved: bool | None
    issue: str
    words: int
    fix: str
    paths: tuple[str, ...]
    functions: tuple[str, ...]
    size: int

    def relatedness(self, other: "Entry") -> float:
        """The share of the two issues' words that are in both."""
        return (self.words & other.words).bit_count() / max((self.words | other.words).bit_count(), 1)


def entry_of(run: LoggedRun, source: str, number: int, facts: TaskFacts) -> Entry:
    fix, issue = Fix.of_run(run), run.issue.lower()
    digest = hashlib.sha256("".join(issue.split()).encode(errors="replace")).hexdigest()[:16] if issue else ""
    return Entry(
        source,
        number,
        task=run.task or digest,
        repo=sys.intern(facts.repo or run.repo),
        commit=facts.commit or run.commit,
        split=facts.split,
        resolved=run.resolved,
        issue=digest,
        words=_sketch(issue),
        fix=fix.digest if fix.hunks else "",
        paths=tuple(map(sys.intern, fix.paths)),
        functions=tuple(map(sys.intern, fix.functions)),
        size=sum(len(action.output or "") for action in run.actions),
    )


def read_task_facts(source: str) -> dict[str, TaskFacts]:
    """Only these few fields are read, so the tasks need not be runnable."""
    facts = {}
    for row in read_rows(source):
        fields, origin = row.fields, row.fields.get("origin")
        split = origin.get("split") if isinstance(origin, dict) else None
        if "instance_id" not in fields or split not in (None, "train", "dev", "test"):
            problem = row.problem or "it needs an `instance_id`, and `origin.split` must be train, dev or test"
            raise InputError(f"{row.place} is not a task: {problem}. Mend it, or give another file to --tasks.")
        repo, commit = (str(fields.get(name) or "") for name in ("repo", "base_commit"))
        facts[str(fields["instance_id"])] = TaskFacts(repo, commit, split)
    return facts


def _sketch(text: str) -> int:
    """A bit for each word: half a kilobyte a run, and two are compared in under a microsecond."""
    bits = bytearray(_SKETCH_BITS // 8)
    for word in set(_WORD.findall(text)) - _COMMON:
        byte, bit = divmod(zlib.crc32(word.encode()) % _SKETCH_BITS, 8)
        bits[byte] |= 1 << bit
    return int.from_bytes(bits)
