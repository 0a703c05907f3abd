"""Checking what a later round began with. It must be what the round before it, or the pull request, had come to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ctxagent.agent.delivery.pull_branch import fetch
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.revising.from_pull_request import changes_up_to
from ctxagent.agent.revising.from_run import LastRound
from ctxagent.agent.revising.inheritance import as_records
from ctxagent.agent.run_folder import INTERDIFF_NAME, round_folder
from ctxagent.agent.verify.record import StoredRun, read_run
from ctxagent.agent.verify.report import Kind, Remark
from ctxagent.agent.verify.tree import Tree
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.sandbox.git import offline_git
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.config import AgentConfig
from ctxagent.store.trajectory import Interdiff, Revision, Start

_SAME_IN_EVERY_ROUND = ("tree", "commit", "issue", "issue_url", "missing_images")


def read_earlier_rounds(run: StoredRun, own: AgentConfig) -> dict[int, StoredRun]:
    """Read the copies that came with the run, by their numbers, the oldest first."""
    rounds = {}
    for earlier in run.start.revision.earlier if run.start.revision else ():
        if folder := _copy_of(earlier.number, run.folder):
            rounds[earlier.number] = read_run(folder, own)
    return dict(sorted(rounds.items()))


def check_beginnings(run: StoredRun, rounds: dict[int, StoredRun], tree: Tree) -> list[Remark]:
    """Compare what each round says that it began with, with the round before it or with the pull request's head."""
    return [
        updated(remark, where=f"round {each.start.revision.number}")
        for each in (*rounds.values(), run)
        if each.start.revision
        for remark in _check_beginning(each, rounds, tree)
    ]


def _check_beginning(run: StoredRun, rounds: dict[int, StoredRun], tree: Tree) -> Iterator[Remark]:
    if not (revision := run.start.revision):
        return
    if not revision.earlier:
        yield from _check_pull_request(run.start, revision, tree)
    elif not (last := rounds.get(revision.number - 1)):
        yield _remark("unconfirmed", f"The folder round-{revision.number - 1} is missing. Get the run again, whole.")
    elif not _same_task(last.start, run.start):
        yield _remark("contradicted", "The round before it has another base or issue.")
    else:
        try:
            expected = replace(LastRound.read(last.folder), folder=Path(revision.earlier[-1].folder))
            yield from _compare(revision, expected.followed_by(revision.request, tree.snapshot), "the round before it")
        except InputError as error:
            yield _remark("contradicted", f"No round can have followed the one before it. {error}")


def check_interdiff(run: StoredRun, gate: Gate) -> Iterator[Remark]:
    """`interdiff.diff` and its evidence must be what the replayed calls give."""
    expected, file = None, run.folder / INTERDIFF_NAME
    if run.start.revision:
        interdiff = make_patch(gate.tracker.interdiff())
        expected = Interdiff(sha256=digest(interdiff), evidence=list(gate.tracker.interdiff_evidence()))
        if not file.is_file() or file.read_bytes() != interdiff:
            message = f"{INTERDIFF_NAME} is missing, or is not what the calls produce."
            yield Remark(kind="contradicted", where="patch", message=message)
    if run.end.interdiff != expected:
        yield Remark(
            kind="contradicted", where="end", message="The steps do not bear out the end record's `interdiff`."
        )


def _check_pull_request(start: Start, revision: Revision, tree: Tree) -> Iterator[Remark]:
    if not (origin := revision.origin) or not start.commit:
        yield _remark("contradicted", "It goes on from neither a run nor a pull request.")
        return
    checkout = replace(tree.checkout, commit=start.commit)
    try:
        if checkout.cloned:  # The reviewer gave this URL.
            fetch(checkout.folder, "origin", origin.head)
        offline_git(checkout.folder, "cat-file", "-e", f"{origin.head}^{{commit}}")
    except InputError:
        cure = f"If it exists, run `git fetch origin {origin.head}` and verify again."
        yield _remark("unconfirmed", f"Your repository does not have the pull request's head. {cure}")
        return
    changes = as_records(tree.snapshot, changes_up_to(origin.head, checkout, tree.snapshot), {})
    expected = Revision(number=2, request=revision.request, origin=origin, threads=revision.threads, changes=changes)
    yield from _compare(revision, expected, "the pull request's head")


def _compare(recorded: Revision, expected: Revision, source: str) -> Iterator[Remark]:
    if names := [f"`{name}`" for name, value in expected if getattr(recorded, name) != value]:
        yield _remark("contradicted", f"What it began with does not follow from {source}: {', '.join(names)}.")


def _copy_of(number: int, run: Path) -> Path | None:
    """An attempt, an earlier try and a copy of a round all lie in the folder that holds the copies."""
    return next((folder for place in (run, run.parent) if (folder := round_folder(place, number)).is_dir()), None)


def _same_task(earlier: Start, later: Start) -> bool:
    """A later round may be given more images."""
    same_fields = all(getattr(earlier, name) == getattr(later, name) for name in _SAME_IN_EVERY_ROUND)
    return same_fields and earlier.images == later.images[: len(earlier.images)]


def _remark(kind: Kind, message: str) -> Remark:
    return Remark(kind=kind, where="round", message=message)
