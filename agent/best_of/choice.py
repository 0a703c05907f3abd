"""Which attempt wins, and why. Each rule keeps the fixes that do best by it, and hands those to the next."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ctxagent.agent.result import SUCCESSES
from ctxagent.common.text import counted
from ctxagent.store.best_of import BestOfRecord, Entry, Ground

Scores = Mapping[int, float]
Rule = tuple[Ground, Callable[[Entry], Any]]

_PROOFS: list[Rule] = [
    ("regressions", lambda entry: not entry.breaks),
    ("proofs", lambda entry: (len(entry.passes), entry.status in SUCCESSES)),
]

HEADINGS = ["Attempt", "Status", "Steps", "Fix", "Proofs passed", "Judge"]


class Choice(NamedTuple):
    winner: int
    ground: Ground


def fixes(entries: list[Entry]) -> list[Entry]:
    """One attempt for each distinct fix."""
    return [entry for entry in entries if entry.fix == entry.attempt]


def finalists(entries: list[Entry]) -> list[Entry]:
    """The fixes that the proofs cannot tell apart."""
    return _narrow(fixes(entries), _PROOFS)[0]


def choose(entries: list[Entry], scores: Scores) -> Choice:
    """Pick the winner by what it breaks, by the proofs, by the judge's `scores`, and then by the smaller signs."""
    votes = Counter(entry.fix for entry in entries)
    rules: list[Rule] = [
        *_PROOFS,
        ("judge", lambda entry: scores.get(entry.attempt, float("-inf"))),
        ("tests_kept", lambda entry: not entry.cuts_tests),
        ("agreement", lambda entry: votes[entry.attempt]),
    ]
    return _choose(entries, rules)


def choose_by_judge(entries: list[Entry], scores: Scores) -> Choice:
    return _choose(entries, [("judge", lambda entry: scores.get(entry.attempt, float("-inf")))])


def explain(best_of: BestOfRecord, choice: Choice) -> str:
    """Say why the winner won, in words that hold nothing that a model wrote."""
    entries, judge = best_of.entries, best_of.judge
    winner, rivals = entries[choice.winner - 1], len(fixes(entries))
    if choice.ground == "no_patch":
        return f"None of the {best_of.size} attempts made a patch."
    if choice.ground == "interrupted":
        return f"The run was interrupted. Attempt {winner.attempt} is the best so far."
    votes = sum(entry.fix == winner.attempt for entry in entries)
    tied = f"The proofs left {len(finalists(entries))} fixes level"
    why = {
        "only_fix": f"{votes} attempts made this fix, and none made another" if votes > 1 else "No other fix competed",
        "regressions": f"Of {rivals} different fixes, it alone is not known to break something",
        "proofs": f"Of {rivals} different fixes, it did best on the proofs",
        "judge": f"{tied}, and the judge preferred this one",
        "tests_kept": f"{tied}, and this one leaves the project's tests as they were",
        "agreement": f"{tied}, and the most attempts ({votes}) made this one",
        "order": f"{tied}, and nothing else told them apart, so the first was taken",
    }
    faced = len(winner.passes + winner.fails + winner.not_run)
    parts = [f"Attempt {winner.attempt} of {best_of.size} won.", f"{why[choice.ground]}."]
    if winner.breaks:
        parts.append("It breaks something that worked, as does every other fix.")
    if not faced:
        parts += [] if winner.status == "checked" else ["No attempt had a proof."]
    else:
        own = "" if winner.attempt in winner.passes else ", but has none of its own"
        parts.append(f"It passes {len(winner.passes)} of {counted(faced, 'proof')}{own}.")
    if any(entry.not_run for entry in entries):
        parts.append("The sandbox failed on some proofs, which count as not passed.")
    if judge and not judge.scores:
        parts.append("The judge gave no verdict, so the choice was made without it.")
    elif judge and judge.problem:
        parts.append("The judge did not read or score every fix in full.")
    return " ".join(parts)


def _choose(entries: list[Entry], rules: list[Rule]) -> Choice:
    if not fixes(entries):
        return Choice(min(entries, key=lambda entry: entry.status == "error").attempt, "no_patch")
    left, ground = _narrow(fixes(entries), [*rules, ("order", lambda entry: -entry.attempt)])
    return Choice(left[0].attempt, ground)


def _narrow(left: list[Entry], rules: list[Rule]) -> tuple[list[Entry], Ground]:
    decisive: Ground = "only_fix"
    for ground, merit in rules:
        if len(left) > 1:
            best = max(map(merit, left))
            left, decisive = [entry for entry in left if merit(entry) == best], ground
    return left, decisive


def standings(best_of: BestOfRecord) -> Iterator[list[str]]:
    scores = best_of.judge.scores if best_of.judge else {}
    mark = " leads" if best_of.decided_by == "interrupted" else " won"
    for entry in best_of.entries:
        faced = len(entry.passes + entry.fails + entry.not_run)
        failed = f" (not {', '.join(map(str, entry.fails))})" if entry.fails else ""
        failed += f" ({len(entry.not_run)} not run)" if entry.not_run else ""
        yield [
            f"{entry.attempt}{mark}" if entry.attempt == best_of.winner and entry.fix else str(entry.attempt),
            f"{entry.status}, breaks checks" if entry.breaks else entry.status,
            str(entry.steps),
            "" if entry.fix is None else "own" if entry.fix == entry.attempt else f"as {entry.fix}",
            f"{len(entry.passes)} of {faced}{failed}" if faced else "",
            f"{scores[entry.attempt]:.3g}" if entry.attempt in scores else "",
        ]
