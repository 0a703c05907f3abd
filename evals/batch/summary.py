"""What a batch came to, and how two batches compare."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fractions import Fraction
from statistics import fmean
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.evals.batch.best_of import compare_ways
from ctxagent.evals.statistics import paired_interval, pass_at, sign_flip_p, wilson_interval
from ctxagent.store.evaluation import CHEATS, Outcome
from ctxagent.store.trajectory import Usage

Json = dict[str, Any]


def summarise(ids: list[str], outcomes: list[Outcome], problems: list[Outcome], attempts: int) -> Json:
    """Build `summary.json`. Its lists of ids are of the first attempt, and its rates of every graded one."""
    first = [outcome for outcome in outcomes if outcome.attempt == 1]
    graded = _by_task(outcomes)
    resolved = sorted(outcome.instance_id for outcome in first if outcome.status == "resolved")
    unresolved = sorted(o.instance_id for o in first if o.is_graded and o.status != "resolved")
    errors = {o.instance_id for o in first if not o.is_graded} | ({p.instance_id for p in problems} - set(ids))
    statuses = {problem.instance_id: problem.status for problem in problems} | {o.instance_id: o.status for o in first}
    notable = (*CHEATS, "patch_failed", "test_timeout")
    listed = [o for o in [*problems, *outcomes] if not o.is_graded or o.limit or o.status in notable]
    return {
        "version": 1,
        "tasks": len(ids),
        "attempts": attempts,
        "resolved_ids": resolved,
        "unresolved_ids": unresolved,
        "error_ids": sorted(errors),
        "incomplete_ids": sorted(set(ids) - {outcome.instance_id for outcome in first}),
        "statuses": dict(sorted(statuses.items())),
        "problems": [o.model_dump(include={"instance_id", "attempt", "status", "detail", "official"}) for o in listed],
        **_rate(graded.values()),
        "resolve_rate_of_all": (of_all := float(sum(map(_share, graded.values())) / len(ids))),
        "interval_of_all": wilson_interval(of_all, len(ids)),
        "pass_at_k": {str(k): _pass_at(k, graded.values()) for k in range(1, attempts + 1)},
        "by_repo": _grouped(graded.values(), "repo"),
        "by_difficulty": _grouped(graded.values(), "difficulty"),
        "agent": _effort([outcome for outcome in outcomes if outcome.is_graded]),
        "best_of": compare_ways(outcomes),
    }


def compare(first: list[Outcome], second: list[Outcome]) -> Json:
    """Compare two batches on the tasks that both graded. The difference is the second's rate less the first's."""
    a, b = _by_task(first), _by_task(second)
    shared = sorted(a.keys() & b.keys())
    if not shared:
        raise InputError("The two batches have no graded task in common. Run both on the same --tasks.")
    differences = {name: _share(b[name]) - _share(a[name]) for name in shared}
    return {
        "tasks": len(shared),
        "left_out": len({outcome.instance_id for outcome in first + second}) - len(shared),
        "a": _rate(a[name] for name in shared),
        "b": _rate(b[name] for name in shared),
        "difference": fmean(differences.values()),
        "interval": paired_interval(list(differences.values())),
        "p_value": sign_flip_p(list(differences.values())),
        "gained_ids": [name for name in shared if differences[name] > 0],
        "lost_ids": [name for name in shared if differences[name] < 0],
    }


def _by_task(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    grouped = defaultdict(list)
    for outcome in outcomes:
        if outcome.is_graded:
            grouped[outcome.instance_id].append(outcome)
    return grouped


def _share(attempts: list[Outcome]) -> Fraction:
    return Fraction(sum(outcome.status == "resolved" for outcome in attempts), len(attempts))


def _rate(tasks: Iterable[list[Outcome]]) -> Json:
    shares = list(map(_share, tasks))
    rate = fmean(shares) if shares else None
    return {"graded": len(shares), "resolve_rate": rate, "interval": wilson_interval(rate or 0, len(shares))}


def _pass_at(k: int, tasks: Iterable[list[Outcome]]) -> float | None:
    chances = [pass_at(k, len(task), int(_share(task) * len(task))) for task in tasks if len(task) >= k]
    return fmean(chances) if chances else None


def _grouped(tasks: Iterable[list[Outcome]], label: str) -> Json:
    groups = defaultdict(list)
    for task in tasks:
        groups[getattr(task[0], label)].append(task)
    return {name: _rate(groups[name]) for name in sorted(groups) if name}


def _effort(outcomes: list[Outcome]) -> Json | None:
    efforts = [(outcome.effort, outcome.status == "resolved") for outcome in outcomes if outcome.effort]
    if not efforts:
        return None
    proven = [resolved for effort, resolved in efforts if effort.status == "proven"]
    unproven = [resolved for effort, resolved in efforts if effort.status == "unproven"]
    return {
        "episodes": len(efforts),
        "mean_steps": fmean(effort.steps for effort, _ in efforts),
        "mean_seconds": fmean(effort.seconds for effort, _ in efforts),
        "usage": sum((effort.usage for effort, _ in efforts), Usage()).model_dump(),
        "refusals": dict(Counter(code for effort, _ in efforts for code in effort.refusals)),
        "stop_reasons": dict(Counter(effort.stop_reason for effort, _ in efforts if effort.stop_reason)),
        "lacked_images_ids": sorted({o.instance_id for o in outcomes if o.effort and o.effort.images_left_out}),
        "proven": len(proven),
        "proven_and_resolved": sum(proven),
        "unproven": len(unproven),
        "unproven_and_resolved": sum(unproven),
    }
