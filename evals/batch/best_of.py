"""Best-of-N in a batch: every attempt is graded once the winner is chosen, so that ways of choosing can be compared."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import Any

from ctxagent.agent.best_of.choice import choose, choose_by_judge
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.records import updated
from ctxagent.evals.batch.folder import OUTCOME_NAME
from ctxagent.evals.grading.grade import LOGS
from ctxagent.evals.statistics import paired_interval, wilson_interval
from ctxagent.store.best_of import BestOfRecord, attempt_folder
from ctxagent.store.evaluation import Outcome, Picks
from ctxagent.store.records import write_record

WAYS = ("first", "mean", "proofs", "judge", "both", "oracle")


async def grade_best_of(
    best_of: BestOfRecord,
    folder: Path,
    kept: Callable[[Path], Awaitable[Outcome | None]],
    grade: Callable[[Path], Awaitable[Outcome]],
) -> Outcome:
    """Grade each distinct patch once, and return the winner's outcome with its logs at the top of `folder`.

    `kept` gives the outcome that is stored in an attempt's folder, if it still holds.
    """
    graded: dict[bytes, tuple[Outcome, Path]] = {}
    patches = {}
    for entry in best_of.entries:
        place = attempt_folder(folder, entry.attempt)
        patches[entry.attempt] = patch = (place / PATCH_NAME).read_bytes()
        if patch not in graded:
            graded[patch] = await kept(place) or await grade(place), place
        write_record(place / OUTCOME_NAME, graded[patch][0])
    outcome, place = graded[patches[best_of.winner or 1]]
    for pattern in LOGS:
        for log in folder.glob(pattern):
            log.unlink()
        for log in place.glob(pattern):
            shutil.copyfile(log, folder / log.name)
    resolved = [number for number, patch in patches.items() if graded[patch][0].status == "resolved"]
    return updated(outcome, best_of=_picks(best_of, resolved))


def compare_ways(outcomes: list[Outcome]) -> dict[str, Any] | None:
    """Rate each way of choosing: its gain over the mean attempt, and its share of the oracle's gain."""
    tasks: dict[str, list[Picks]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.best_of and outcome.is_graded:
            tasks[outcome.instance_id].append(outcome.best_of)
    if not tasks:
        return None
    everything = [picks for task in tasks.values() for picks in task]
    shares = {
        way: [sum((_share(picks, way) for picks in task), Fraction()) / len(task) for task in tasks.values()]
        for way in WAYS
    }
    gains = {way: [share - mean for share, mean in zip(shares[way], shares["mean"], strict=True)] for way in WAYS}
    room = sum(gains["oracle"])
    judged = sum(picks.judged == "scored" for picks in everything)
    ways = {
        way: {
            "resolve_rate": fmean(shares[way]),
            "interval": wilson_interval(fmean(shares[way]), len(tasks)),
            "gain": fmean(gains[way]),
            "gain_interval": paired_interval(gains[way]),
            "recovered": float(sum(gains[way]) / room) if room else None,
        }
        for way in WAYS
        if way != "judge" or judged
    }
    return {
        "size": everything[0].size,
        "tasks": len(tasks),
        "ways": ways,
        "judged": judged,
        "judge_failures": sum(picks.judged == "failed" for picks in everything),
        "judge_problem": next(filter(None, (picks.judge_problem for picks in everything)), None),
        "crashed_attempts": sum(picks.crashed for picks in everything),
        "decided_by": dict(Counter(picks.decided_by for picks in everything)),
    }


def _picks(best_of: BestOfRecord, resolved: list[int]) -> Picks:
    judge, entries = best_of.judge, best_of.entries
    return Picks(
        size=best_of.size,
        resolved=resolved,
        proofs=choose(entries, {}).winner,
        judge=choose_by_judge(entries, judge.scores if judge else {}).winner,
        both=best_of.winner or 1,
        decided_by=best_of.decided_by or "order",
        judged="not_asked" if judge is None else "scored" if judge.scores else "failed",
        judge_problem=judge.problem if judge else None,
        crashed=sum(entry.status == "error" for entry in entries),
    )


def _share(picks: Picks, way: str) -> Fraction:
    if way == "mean":
        return Fraction(len(picks.resolved), picks.size)
    if way == "oracle":
        return Fraction(bool(picks.resolved))
    return Fraction((1 if way == "first" else getattr(picks, way)) in picks.resolved)
