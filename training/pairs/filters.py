"""The paper's cascade: from runs to couples that fix different issues in the same code.

A run passes a "same" filter if a run of another task shares that thing. Runs are grouped, never compared all with all.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.index import Entry
from ctxagent.training.pairs.settings import Settings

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

Keys = Callable[[Entry], Iterable[Hashable]]


class Couple(NamedTuple):
    """Two runs, and a function that both change. It gives two pairs: each run is the other's near miss."""

    first: Entry
    second: Entry
    function: str


def choose_couples(
    entries: list[Entry], settings: Settings, funnel: Funnel, new: Container[Entry] | None = None
) -> list[Couple]:
    """The best first."""

    def tree(entry: Entry) -> Hashable:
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

    couples = funnel.keep(DIFFERENT_ISSUES, _neighbours(entries, tree), _have_different_issues)
    if new is not None:
        couples = funnel.keep(HAS_NEW_RUN, couples, lambda c: c.first in new or c.second in new)
    couples = funnel.keep(RELATED_ISSUES, couples, lambda c: c.first.relatedness(c.second) >= settings.min_relatedness)
    couples = funnel.keep(DIFFERENT_FIXES, couples, lambda c: c.first.fix != c.second.fix)
    couples = funnel.keep(SAME_SPLIT, couples, lambda c: c.first.split == c.second.split)
    return _spread(sorted(couples, key=_closeness, reverse=True), settings.per_run, funnel)


def _is_first_of_its_kind() -> Callable[[Entry], bool]:
    """Copies, a run rendered in three ways, and attempts that reach the same patch all count once."""
    seen: set[tuple[str, ...]] = set()

    def test(entry: Entry) -> bool:
        key = entry.repo, entry.issue, entry.fix
        is_new = key not in seen
        seen.add(key)
        return is_new

    return test


def _sharing(step: Filter, entries: list[Entry], funnel: Funnel, keys: Keys) -> list[Entry]:
    first_task: dict[Hashable, str] = {}
    shared = {key for entry in entries for key in keys(entry) if first_task.setdefault(key, entry.task) != entry.task}
    return funnel.keep(step, entries, lambda entry: not shared.isdisjoint(keys(entry)))


def _neighbours(entries: list[Entry], tree: Callable[[Entry], Hashable]) -> Iterator[Couple]:
    """Runs of like length, so that little is cut to balance them."""
    groups: dict[tuple[Hashable, str], list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.size, entry.issue, entry.fix)):
        for function in entry.functions:
            groups[tree(entry), function].append(entry)
    met: dict[Entry, list[Entry]] = defaultdict(list)
    for (_, function), group in groups.items():
        for index, first in enumerate(group):
            for second in group[index + 1 : index + 1 + NEIGHBOURS]:
                if second not in met[first]:
                    met[first].append(second)
                    yield Couple(first, second, function)


def _have_different_issues(couple: Couple) -> bool:
    return couple.first.task != couple.second.task and couple.first.issue != couple.second.issue


def _closeness(couple: Couple) -> tuple[int, float]:
    """A shared method makes a harder pair than a shared class alone."""
    shared = set(couple.first.functions).intersection(couple.second.functions)
    return min(len(shared), 2), couple.first.relatedness(couple.second)


def _spread(couples: list[Couple], per_run: int, funnel: Funnel) -> list[Couple]:
    """Every run gets its best partner before any gets a second. Two tasks meet once, however many their attempts."""
    uses: Counter[Entry] = Counter()
    chosen: dict[frozenset[str], Couple] = {}
    for most in range(1, per_run + 1):
        for couple in couples:
            if uses[couple.first] < most and uses[couple.second] < most:
                tasks = frozenset((couple.first.task, couple.second.task))
                if tasks not in chosen:
                    chosen[tasks] = couple
                    uses.update((couple.first, couple.second))
    funnel.add(NOT_OVERUSED, kept=len(chosen), dropped=len(couples) - len(chosen))
    return list(chosen.values())
