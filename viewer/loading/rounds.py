"""The rounds of a revised run. A later round keeps a copy of each earlier one, which is checked before it is shown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ctxagent.agent.gate.citations import PATCH, REQUEST, in_round
from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME, round_folder
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.store.shared import run_id
from ctxagent.store.trajectory import CheckedCitation, EarlierRound, HunkEvidence, PatchVerdict
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory
from ctxagent.viewer.loading.citations import CitationLocator
from ctxagent.viewer.loading.run_rows import own_row, patch_beside
from ctxagent.viewer.loading.scope import UNREADABLE, Scope
from ctxagent.viewer.loading.timeline import steps_of, text_source
from ctxagent.viewer.records import CallView, RoundView, RunRow

_INSIDE_A_RUN = re.compile(r"(attempt|earlier|round)-\d+")
_PATCH_IN_PROMPT = re.compile(rf"(?ms).*^\[{PATCH}\]\n(.*)^\[end of {PATCH}\]$")


def copy_of_round(file: Path, number: int) -> Path:
    """Find the trajectory of an earlier round. An attempt, a try or a copy shares those of the run that holds it."""
    folder = file.parent
    while not round_folder(folder, number).exists() and _INSIDE_A_RUN.fullmatch(folder.name):
        folder = folder.parent
    return round_folder(folder, number) / TRAJECTORY_NAME


class Rounds:
    """A run's rounds up to its own. Their `views` get their citations and hunks once the run has its locator."""

    def __init__(self, file: Path, trajectory: Trajectory, scope: Scope) -> None:
        self._scope = scope
        self._stored: list[tuple[RoundView, Path, Trajectory]] = []
        self.views: list[RoundView] = []
        if not (revision := trajectory.start.revision):
            return
        if revision.origin:
            self.views.append(RoundView(1, "earlier", origin=scope.clean(revision.origin.url)))
        self.views += [self._earlier(each, copy_of_round(file, each.number)) for each in revision.earlier]
        row, end = own_row(file, scope), trajectory.end
        own = RoundView(revision.number, "this", scope.clean(revision.request), row.status, row.caveat)
        own.summary, own.sources = scope.clean(end.summary or "") if end else "", self._sources(own, trajectory)
        self.views.append(own)
        self._stored.append((own, file, trajectory))

    @property
    def sources(self) -> list[CallView]:
        return [call for view in self.views for call in view.calls]

    def locate(self, locator: CitationLocator) -> None:
        for view, file, trajectory in self._stored:
            replies = (reply for step in trajectory.steps for reply in step.replies)
            for call, reply in zip((call for step in view.steps for call in step.calls), replies, strict=False):
                locator.cite(call, [_citation_in_round(view, citation) for citation in reply.citations])
            if not (end := trajectory.end):
                continue
            patch = patch_beside(file, self._scope, INTERDIFF_NAME if end.interdiff else PATCH_NAME)
            if end.interdiff and digest(patch) != end.interdiff.sha256:
                view.problem = f"Its {INTERDIFF_NAME} was changed or removed, so what it changed is not shown."
            else:
                evidence = _evidence_in_round(view, (end.interdiff or end).evidence)
                view.hunks = locator.hunks(patch, evidence, PatchVerdict(changed_tests=end.changed_tests))

    def _earlier(self, stored: EarlierRound, file: Path) -> RoundView:
        scope = self._scope
        view = RoundView(stored.number, "earlier", scope.clean(stored.request or ""), stored.status)
        view.summary = scope.clean(stored.summary or "")
        try:
            trajectory = read_trajectory(file) if scope.has_file(file) else None
            if not trajectory or run_id(trajectory, patch_beside(file, scope)) != stored.run:
                raise InputError("It is not that round.")
        except UNREADABLE:
            view.problem = f"Its copy in {file.parent.name}/ was changed or removed, so its steps are not shown."
            view.sources = self._sources(view, None)
            return view
        row = own_row(file, scope)
        view.key, view.caveat = row.key, row.caveat
        view.sources, view.steps = self._sources(view, trajectory), steps_of(trajectory, scope)
        for call in (call for step in view.steps for call in step.calls):
            call.id = _name_in_round(view, call.id)
        self._stored.append((view, file, trajectory))
        return view

    def _sources(self, view: RoundView, trajectory: Trajectory | None) -> list[CallView]:
        if view.number == 1:
            return []
        sources = [text_source(_name_in_round(view, REQUEST), view.request)]
        if trajectory and trajectory.briefing and (shown := _PATCH_IN_PROMPT.match(trajectory.briefing.task_prompt)):
            sources.append(text_source(_name_in_round(view, PATCH), self._scope.clean(shown[1].rstrip()), PATCH))
        return sources


def with_later_rounds(row: RunRow, rounds: list[RoundView], others: Sequence[RunRow]) -> list[RoundView]:
    """Add the runs that revise this one. A run is never written again, so only they know of it."""
    later = sorted((other for other in others if row.run_id in other.earlier_rounds), key=lambda other: other.round)
    views = [RoundView(each.round, "later", each.request, each.status, each.caveat, key=each.key) for each in later]
    if views and not rounds:
        return [RoundView(1, "this", status=row.status, caveat=row.caveat), *views]
    return [*rounds, *views]


def _name_in_round(view: RoundView, name: str) -> str:
    """Name a call or a source of a round as a later round's record does."""
    return name if view.when == "this" else in_round(view.number, name)


def _citation_in_round(view: RoundView, citation: CheckedCitation) -> CheckedCitation:
    return updated(citation, source=_name_in_round(view, citation.source))


def _evidence_in_round(view: RoundView, evidence: Iterable[HunkEvidence]) -> list[HunkEvidence]:
    return [
        updated(
            each,
            reply=_name_in_round(view, each.reply),
            citations=[_citation_in_round(view, c) for c in each.citations],
        )
        for each in evidence
    ]
