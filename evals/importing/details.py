"""What a log leaves unsaid, from its prompt, its name and the files beside it."""

import json
import posixpath
import re
from pathlib import Path

from ctxagent.common.diffs import read_patch, touched_paths
from ctxagent.evals.batch.folder import OUTCOME_NAME
from ctxagent.evals.importing.chat import text_of
from ctxagent.evals.importing.record import Json, LoggedRun
from ctxagent.store.evaluation import Outcome

# Each harness's words before and after the issue.
_FRAMES = (
    ("<pr_description>", "</pr_description>"),
    ("<issue_description>", "</issue_description>"),
    ("[issue]\n", "\n[end of issue]"),
    ("\nISSUE:\n", "\nINSTRUCTIONS:"),
    ("Please solve this issue:", "You can execute bash commands"),
    ("\nTask Description:\n", "\nCurrent terminal state:"),
)
# SWE-bench's `owner__name-123`, and SWE-smith's `owner__name.commit.bug`.
_TASK_ID = re.compile(
    r"(?P<owner>[\w-]+?)__(?P<name>[\w.-]+?)(?:-\d+(?![\w-])|-\d+(?=_\d)|\.(?P<commit>[0-9a-f]{8})\.\w+)"
)


def complete(run: LoggedRun, fields: Json, file: Path | None) -> LoggedRun:
    """Fill in what a run lacks from its row's `fields`, and from beside `file` if that holds this run alone."""
    run.tools = [tool for tool in run.tools if isinstance(tool, dict)] if isinstance(run.tools, list) else []
    run.issue = (run.issue or issue_in(run.prompt)).replace("\r\n", "\n").strip()
    run.task = run.task or text_of(fields.get("instance_id"))
    run.repo = run.repo or text_of(fields.get("repo"))
    run.commit = run.commit or text_of(fields.get("base_commit"))
    verdicts = (run.resolved, fields.get("resolved"), (fields.get("report") or {}).get("resolved"))
    run.resolved = next((verdict for verdict in verdicts if isinstance(verdict, bool)), None)
    if file:
        _look_beside(run, file)
    if named := _TASK_ID.match(run.task):
        run.repo = run.repo or f"{named['owner']}/{named['name']}"
        run.commit = run.commit or named["commit"] or ""
        if re.fullmatch(r"_\d+", run.task[named.end() :]):  # SWE-Gym numbers the attempts at a task.
            run.task = named[0]
    run.patch = _tidy(run.patch)
    if run.format != "ctxagent" and (paths := _foreign_paths(run)):
        run.patch = ""
        run.warning = f"its patch changes {paths[0]}, which the run never names, so it is another run's and is left out"
    return run


def issue_in(prompt: str) -> str:
    for opening, closing in _FRAMES:
        inside, closed, _ = prompt.partition(opening)[2].rpartition(closing)
        if closed:
            return inside.strip().removeprefix("Consider the following PR description:")
    return prompt


def _look_beside(run: LoggedRun, file: Path) -> None:
    if (path := file.with_name(OUTCOME_NAME)).is_file():
        outcome = Outcome.model_validate_json(path.read_bytes())
        run.task, run.repo = outcome.instance_id, outcome.repo or run.repo
        run.resolved = outcome.status == "resolved" if outcome.is_graded else None
    elif not run.task and file.resolve().parent.parent.parent.name == "attempts":  # It has not been graded yet.
        run.task = file.resolve().parent.parent.name
    elif not run.task and (named := _TASK_ID.match(file.name)):
        run.task = named[0]
    if run.format == "swe-agent" and (path := file.with_suffix(".report.json")).is_file():
        run.resolved = bool(json.loads(path.read_bytes())["resolved"])


def _tidy(patch: str) -> str:
    """Clean a patch that was read from a terminal: it starts with other output, and has a CR on every line."""
    start = re.search(r"(?m)^(diff --git |--- )", patch)
    patch = patch[start.start() :] if start else ""
    return patch.replace("\r\n", "\n") if patch.partition("\n")[0].endswith("\r") else patch


def _foreign_paths(run: LoggedRun) -> list[str]:
    """The files that the patch changes, if the run names none. New files do not count: every run has `reproduce.py`."""
    paths = [file.old_path for file in read_patch(run.patch) if file.old_path] or touched_paths(run.patch)
    typed = "\n".join(action.typed for action in run.actions)
    for path in paths:
        if path in typed or any(path in (action.output or "") for action in run.actions):
            return []
        folder, name = posixpath.split(path)
        if name in typed and folder.partition("/")[0] in typed:  # It may have gone there by `cd`.
            return []
    return paths
