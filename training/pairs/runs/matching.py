"""The paper's cascade of filters: from an index of runs to matches, which fix different issues in the same code.

A run passes a "same" filter if a run of another task shares that thing. Runs are grouped, and never compared all with
all.
"""

import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.evals.importing.record import LoggedRun
from ctxagent.evals.rows import read_rows
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.pair import Split
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.funnel import Filter, Funnel

_SKETCH_BITS = 4096
_WORD = re.compile(r"[a-z]{4,}")
_COMMON = frozenset(
    "about also been being description does from have here into like only other should some than that their them "  # noqa: SIM905
    "then there these they this using what when where which while will with would".split()
)


# In a function that many runs change, each meets only so many of the next in length.
NEIGHBOURS = 12

_MORE_RUNS = "Mine more runs, of tasks that lie in the same code."

HAS_ISSUE = Filter("has an issue", "runs", "The logs hold no first message.")
HAS_FIX = Filter("has a patch", "runs", "A run needs a patch of its own that changes more than tests.")
RESOLVED = Filter("resolved", "runs", "No log says that its task was resolved. Grade the runs, or drop --resolved.")
NO_DUPLICATE = Filter("not a duplicate", "runs", _MORE_RUNS)
SAME_REPOSITORY = Filter("same repository", "runs", "It takes two tasks of one repository. --tasks can name it.")
SAME_COMMIT = Filter("same commit", "runs", "Drop --strict, or give --tasks if the logs lack their commits.")
SAME_FILE = Filter("same file", "runs", _MORE_RUNS)
SAME_FUNCTION = Filter("same function or class", "runs", _MORE_RUNS)
DIFFERENT_ISSUES = Filter("different issues", "couples", _MORE_RUNS)
HAS_NEW_RUN = Filter("holds a new run", "couples", _MORE_RUNS)
RELATED_ISSUES = Filter("related issues", "couples", "Lower --min-relatedness.")
DIFFERENT_FIXES = Filter("different patches", "couples", "The runs all make the same change. " + _MORE_RUNS)
SAME_SPLIT = Filter(
    "same split", "couples", "The tasks that share code are in different splits, or not all in --tasks."
)
NOT_OVERUSED = Filter("within --per-run", "couples", "Raise --per-run.")


@dataclass(frozen=True)
class MiningSettings:
    """The options of `ctxagent pairs mine`."""

    strict: bool = False
    resolved: bool = False
    min_relatedness: float = 0.03
    per_run: int = 4
    count: int = 2000
    max_tokens: int = 32_000
    """For the whole question. The paper drops prompts past 32,768, and a chat template needs some of that."""
    tokenizer: str | None = None
    prose: bool = True
    tasks: str | None = None


@dataclass(frozen=True, slots=True)
class TaskFacts:
    """What a task file knows that a log may not."""

    repo: str = ""
    commit: str = ""
    split: Split | None = None


@dataclass(frozen=True, slots=True, eq=False)
class IndexedRun:
    """The little that is kept of a run while all are read.

    `source` and `number` find the run again. `issue` and `fix` are digests, and empty if it has none.
    """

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

    def relatedness(self, other: "IndexedRun") -> float:
        """The share of the two issues' words that are in both."""
        return (self.words & other.words).bit_count() / max((self.words | other.words).bit_count(), 1)


def index_run(run: LoggedRun, source: str, number: int, facts: TaskFacts) -> IndexedRun:
    fix, issue = Fix.of_run(run), run.issue.lower()
    issue_digest = digest("".join(issue.split()).encode(errors="replace"), 16) if issue else ""
    return IndexedRun(
        source,
        number,
        task=run.task or issue_digest,
        repo=sys.intern(facts.repo or run.repo),
        commit=facts.commit or run.commit,
        split=facts.split,
        resolved=run.resolved,
        issue=issue_digest,
        words=_sketch(issue),
        fix=fix.digest if fix.hunks else "",
        paths=tuple(map(sys.intern, fix.paths)),
        functions=tuple(map(sys.intern, fix.functions)),
        size=sum(len(action.output or "") for action in run.actions),
    )


def read_task_facts(source: str) -> dict[str, TaskFacts]:
    """Read each task's repository, commit and split. Nothing else is read, so the tasks need not be runnable."""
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
    """Set a bit for each word. That takes half a kilobyte a run, and two compare in under a microsecond."""
    bits = bytearray(_SKETCH_BITS // 8)
    for word in set(_WORD.findall(text)) - _COMMON:
        byte, bit = divmod(zlib.crc32(word.encode()) % _SKETCH_BITS, 8)
        bits[byte] |= 1 << bit
    return int.from_bytes(bits)


Keys = Callable[[IndexedRun], Iterable[Hashable]]


class RunMatch(NamedTuple):
    """Two runs, and a function that both change. It gives a mirrored pair: each run is the other's near miss."""

    first: IndexedRun
    second: IndexedRun
    function: str


def match_runs(
    entries: list[IndexedRun], settings: MiningSettings, funnel: Funnel, new: Container[IndexedRun] | None = None
) -> list[RunMatch]:
    """Find the matches that pass every filter, the best first. With `new`, each holds one of those runs."""

    def tree(entry: IndexedRun) -> Hashable:
        # Some logs abbreviate the commit.
        return entry.repo.lower(), entry.commit[:8] if settings.strict else ""

    entries = funnel.keep(HAS_ISSUE, entries, lambda entry: bool(entry.issue))
    entries = funnel.keep(HAS_FIX, entries, lambda entry: bool(entry.fix))
    if settings.resolved:
        entries = funnel.keep(RESOLVED, entries, lambda entry: entry.resolved is True)
    entries = funnel.keep(NO_DUPLICATE, entries, _is_first_of_its_kind())
    entries = _sharing(SAME_REPOSITORY, entries, funnel, lambda e: [e.repo.lower()] if e.repo else [])
    if settings.strict:
        entries = _sharing(SAME_COMMIT, entries, funnel, lambda e: [tree(e)] if e.commit else [])
    entries = _sharing(SAME_FILE, entries, funnel, lambda e: [(tree(e), path) for path in e.paths])
    entries = _sharing(SAME_FUNCTION, entries, funnel, lambda e: [(tree(e), name) for name in e.functions])

    matches = funnel.keep(DIFFERENT_ISSUES, _neighbours(entries, tree), _have_different_issues)
    if new is not None:
        matches = funnel.keep(HAS_NEW_RUN, matches, lambda c: c.first in new or c.second in new)
    matches = funnel.keep(RELATED_ISSUES, matches, lambda c: c.first.relatedness(c.second) >= settings.min_relatedness)
    matches = funnel.keep(DIFFERENT_FIXES, matches, lambda c: c.first.fix != c.second.fix)
    matches = funnel.keep(SAME_SPLIT, matches, lambda c: c.first.split == c.second.split)
    return _spread(sorted(matches, key=_closeness, reverse=True), settings.per_run, funnel)


def _is_first_of_its_kind() -> Callable[[IndexedRun], bool]:
    """Copies, a run rendered in three ways, and attempts that reach the same patch all count once."""
    seen: set[tuple[str, ...]] = set()

    def test(entry: IndexedRun) -> bool:
        key = entry.repo, entry.issue, entry.fix
        is_new = key not in seen
        seen.add(key)
        return is_new

    return test


def _sharing(step: Filter, entries: list[IndexedRun], funnel: Funnel, keys: Keys) -> list[IndexedRun]:
    first_task: dict[Hashable, str] = {}
    shared = {key for entry in entries for key in keys(entry) if first_task.setdefault(key, entry.task) != entry.task}
    return funnel.keep(step, entries, lambda entry: not shared.isdisjoint(keys(entry)))


def _neighbours(entries: list[IndexedRun], tree: Callable[[IndexedRun], Hashable]) -> Iterator[RunMatch]:
    """Match runs of like length, so that little is cut to balance them."""
    groups: dict[tuple[Hashable, str], list[IndexedRun]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.size, entry.issue, entry.fix)):
        for function in entry.functions:
            groups[tree(entry), function].append(entry)
    met: dict[IndexedRun, list[IndexedRun]] = defaultdict(list)
    for (_, function), group in groups.items():
        for index, first in enumerate(group):
            for second in group[index + 1 : index + 1 + NEIGHBOURS]:
                if second not in met[first]:
                    met[first].append(second)
                    yield RunMatch(first, second, function)


def _have_different_issues(match: RunMatch) -> bool:
    return match.first.task != match.second.task and match.first.issue != match.second.issue


def _closeness(match: RunMatch) -> tuple[int, float]:
    """Rank a match. A shared method makes a harder pair than a shared class alone."""
    shared = set(match.first.functions).intersection(match.second.functions)
    return min(len(shared), 2), match.first.relatedness(match.second)


def _spread(matches: list[RunMatch], per_run: int, funnel: Funnel) -> list[RunMatch]:
    """Give every run its best partner before any gets a second. Two tasks meet once, however many their attempts."""
    uses: Counter[IndexedRun] = Counter()
    chosen: dict[frozenset[str], RunMatch] = {}
    for most in range(1, per_run + 1):
        for match in matches:
            if uses[match.first] < most and uses[match.second] < most:
                tasks = frozenset((match.first.task, match.second.task))
                if tasks not in chosen:
                    chosen[tasks] = match
                    uses.update((match.first, match.second))
    funnel.add(NOT_OVERUSED, kept=len(chosen), dropped=len(matches) - len(chosen))
    return list(chosen.values())


def assign_splits(matches: Sequence[RunMatch]) -> list[Split]:
    """Give each match a split, so that no two splits share a task.

    A task file's split stands. Other tasks that matches link, however indirectly, all go to the split of one of their
    functions, by the rule of `tasks make`.
    """
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = name = parents[parent]
        return name

    unplaced = [match for match in matches if match.first.split is None]
    for first, second, _ in unplaced:
        # One issue may go by two ids.
        for name in (first.issue, second.task, second.issue):
            parents[root(name)] = root(first.task)
    functions: dict[str, str] = {}
    for first, _, function in unplaced:
        group = root(first.task)
        functions[group] = min(function, functions.get(group, function))
    return [first.split or split_of(functions[root(first.task)]) for first, _, _ in matches]
