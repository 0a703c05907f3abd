"""Other agents' runs, as the importers read them."""

import itertools
from pathlib import Path

from ctxagent.evals.browsing.evidence import Locator
from ctxagent.evals.browsing.rows import title_of
from ctxagent.evals.browsing.runs import shown_arguments
from ctxagent.evals.browsing.scope import Scope
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_source
from ctxagent.store.run_view import Call, RunRow, RunView, StepView

_GRADES = {True: "resolved", False: "unresolved", None: ""}


def imported_rows(file: Path, scope: Scope) -> dict[int, RunRow | Skipped]:
    """By their numbers in the file."""

    def read() -> dict[int, RunRow | Skipped]:
        runs = read_source(str(file))
        return {number: run if isinstance(run, Skipped) else _row(run, file, number, scope) for number, run in runs}

    return scope.cached("imported", [file], read)


def imported_run(file: Path, number: int, scope: Scope) -> RunView:
    _, logged = next(read_source(str(file), {number}), (number, Skipped(str(file), "it has fewer rows now")))
    if isinstance(logged, Skipped):
        item, problem = scope.item(file, number), f"{logged.place} gives no run: {logged.reason}."
        return RunView(RunRow(item.key, item.name, status="damaged", problem=problem))
    run = RunView(_row(logged, file, number, scope), logged.place, commit=logged.commit)
    run.issue = [Call("issue", "issue", text=(issue := scope.clean(logged.issue)), output=(0, len(issue)))]
    run.prompts = {name: scope.clean(text) for name, text in (("system", logged.system), ("task", logged.prompt))}
    run.notes = [f"Warning: {logged.warning}."] if logged.warning else []
    numbers = itertools.count(1)
    for step in logged.steps:
        calls = []
        for action in step.actions:
            text, arguments = scope.clean(action.output or ""), shown_arguments(action.arguments, scope)
            calls.append(Call(f"o{next(numbers)}", action.tool, arguments, text, (0, len(text))))
        notes = [scope.clean(step.note)] if step.note else []
        run.steps.append(StepView(scope.clean(step.text.strip()), calls, scope.clean(step.reasoning), notes))
    run.hunks = Locator(run.calls, scope).hunks(logged.patch.encode(errors="replace"), [])
    return run


def _row(run: LoggedRun, file: Path, number: int, scope: Scope) -> RunRow:
    item = scope.item(file, number)
    return RunRow(
        item.key,
        run.task or item.name + run.place.removeprefix(str(file)),
        title_of(scope.clean(run.issue)),
        grade=_GRADES[run.resolved],
        harness=run.format,
        model=run.model,
        repo=run.repo,
        steps=len(run.steps),
    )
