"""Checking the record of a best-of-N run: its table of attempts, and the choice that follows from it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from ctxagent.agent.best_of.candidates import Candidate, CrossCheck, entries_of
from ctxagent.agent.best_of.choice import choose, explain
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.result import result_of
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.agent.verify.record import StoredRun
from ctxagent.agent.verify.report import Kind, Remark
from ctxagent.common.records import updated
from ctxagent.sandbox.contract import Environment
from ctxagent.store.best_of import BestOfRecord, Entry, attempt_folder
from ctxagent.store.trajectory import End, Start
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

ReplayAttempt = Callable[[Path], Awaitable[tuple[Gate, list[Remark]]]]
_FROM_THE_END = ("status", "stop_reason", "steps", "usage", "error")


def false_winner(folder: Path, best_of: BestOfRecord) -> str | None:
    """Why the run's files cannot be those of the winner that `best_of` names."""
    numbers = [entry.attempt for entry in best_of.entries]
    if best_of.winner not in numbers or numbers != list(range(1, len(numbers) + 1)) or len(numbers) != best_of.size:
        return "The record of the attempts does not list each of them once, with a winner among them."
    for name in (TRAJECTORY_NAME, PATCH_NAME):
        original = attempt_folder(folder, best_of.winner or 0) / name
        if original.is_file() and original.read_bytes() != (folder / name).read_bytes():
            return f"{name} is not that of attempt {best_of.winner}, the winner."
    return None


def has_attempts(folder: Path, best_of: BestOfRecord) -> bool:
    """Whether every attempt's own files came with the run."""
    folders = [attempt_folder(folder, entry.attempt) for entry in best_of.entries]
    return all((attempt / name).is_file() for attempt in folders for name in (TRAJECTORY_NAME, PATCH_NAME))


def check_choice(run: StoredRun, best_of: BestOfRecord) -> Iterator[Remark]:
    """The winner and the reason must follow from the table, and the winner's row from its run."""
    choice = choose(best_of.entries, best_of.judge.scores if best_of.judge else {})
    if best_of.decided_by == "interrupted":
        choice = choice._replace(ground="interrupted")
    recorded = [f"Attempt {best_of.winner}, by `{best_of.decided_by}`.", best_of.reason]
    expected = [f"Attempt {choice.winner}, by `{choice.ground}`.", explain(best_of, choice)]
    if recorded != expected:
        message = "The winner, or the reason for it, does not follow from the table of attempts."
        yield Remark(kind="contradicted", where="best-of", message=message, recorded=recorded, replayed=expected)
    if best_of.size != run.sessions[-1].recorded.best_of:
        yield Remark(kind="contradicted", where="best-of", message="The run's settings ask for another number of them.")
    if not _describes(best_of.entries[(best_of.winner or 1) - 1], run.end):
        yield Remark(kind="contradicted", where="best-of", message="The winner's row is not that of this run.")


async def check_attempts(
    run: StoredRun, best_of: BestOfRecord, winner: Gate, replay: ReplayAttempt, environment: Environment
) -> list[Remark]:
    """Replay the attempts that lost, put every proof to every fix again, and compare the table."""
    candidates, remarks = [], []
    for entry in best_of.entries:
        folder, where = attempt_folder(run.folder, entry.attempt), f"attempt {entry.attempt}"
        trajectory = read_trajectory(folder)
        if not trajectory.end or not _same_task(trajectory.start, run.start) or not _describes(entry, trajectory.end):
            return [Remark(kind="contradicted", where=where, message="Its row is not that of the run in its folder.")]
        if entry.attempt == best_of.winner:
            gate = winner
        elif trajectory.briefing is None:  # It failed before the model was asked anything.
            gate = Gate(environment.snapshot, "", "off")
        else:
            gate, found = await replay(folder)
            remarks += [updated(remark, where=f"{where}, {remark.where}") for remark in found]
        result = result_of(trajectory.end, (folder / PATCH_NAME).read_bytes(), run.start.repo, folder)
        candidates.append(Candidate(entry.attempt, result, gate))
    if not all(map(_can_compete, candidates)):
        message = "The proofs could not be put to the other fixes, since an attempt did not come again."
        return [*remarks, Remark(kind="unconfirmed", where="best-of", message=message)]
    checks = CrossCheck(environment, run.sessions[-1].agent.command_timeout, asyncio.Semaphore(os.cpu_count() or 1))
    async with asyncio.TaskGroup() as tasks:
        for candidate in candidates:
            if candidate.result.patch and not candidate.result.error:
                checks.add(candidate, tasks)
    for old, new in zip(best_of.entries, entries_of(candidates, checks), strict=True):
        remarks += _compare_rows(old, new)
    return remarks


def _compare_rows(old: Entry, new: Entry) -> Iterator[Remark]:
    """A proof that the run could not put to a fix claims nothing, whatever it gives now."""
    faced = sorted(new.passes + new.fails + new.not_run)
    held = {name: [n for n in getattr(new, name) if n not in old.not_run] for name in ("passes", "fails")}
    new = updated(new, **(held | {"not_run": [n for n in faced if n in old.not_run + new.not_run]}))
    if names := [name for name in Entry.model_fields if getattr(old, name) != getattr(new, name)]:
        kind: Kind = "unconfirmed" if {"passes", "fails", "not_run"}.issuperset(names) else "contradicted"
        recorded, replayed = ([f"{name}: {getattr(row, name)}" for name in names] for row in (old, new))
        message = "Its row in the table of attempts did not come again."
        yield Remark(kind=kind, where=f"attempt {old.attempt}", message=message, recorded=recorded, replayed=replayed)


def _can_compete(candidate: Candidate) -> bool:
    proof, replies = candidate.result.proof, candidate.gate.replies
    return proof is None or proof.source in replies


def _describes(entry: Entry, end: End) -> bool:
    return all(getattr(entry, name) == getattr(end, name) for name in _FROM_THE_END)


def _same_task(one: Start, other: Start) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in ("tree", "commit", "issue", "revision"))
