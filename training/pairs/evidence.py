"""Pairs that need the evidence: both sides show the same code, and differ in the observation that decides the fix.

They come from two small bugs in one function. The lines of both bugs are masked on both sides, and the question is the
same for both, so only what was observed can tell which patch is called for.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations, groupby
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from ctxagent.agent.gate.source import Source
from ctxagent.common.diffs import read_hunks
from ctxagent.common.text import shortened
from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.grounding.reference import BugFailure
from ctxagent.evals.grounding.score import fix_of
from ctxagent.evals.probe.question import ask
from ctxagent.evals.tasks.making.functions import Function, last_line
from ctxagent.evals.tasks.making.issue_text import result_in
from ctxagent.evals.tasks.making.repository import function_at
from ctxagent.store.pair import Provenance
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import Trajectory
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.mirroring import MirroredPair, PairSide, cleaned, mirror
from ctxagent.training.pairs.runs.masking import PATCH_MASKED

BUGS_A_FUNCTION = 4
FAILURE_LINES = 8


class Observation(NamedTuple):
    """What a run's command showed of a bug, and where that run is kept."""

    text: str
    place: str


def failure_seen(task: Task, trajectory: Trajectory) -> str | None:
    """Quote the first output that showed the bug's failure, before the run had changed any code."""
    failure, typed = BugFailure(fix_of(task), task.FAIL_TO_PASS, trajectory.start.issue), ""
    for number, reply in enumerate((reply for step in trajectory.steps for reply in step.replies), 1):
        if any(change.role == "patch" for change in reply.changes):
            break
        typed += f"{reply.command or ''}\n"
        source = Source(reply.id, number, reply.text, reply.shown_output, reply.command or "", reply.path)
        if lines := [line.raw for n, line in enumerate(source.lines) if failure.reported_at(source, n, typed)]:
            return "\n".join(shortened(line, 240) for line in lines[:FAILURE_LINES])
    return None


def evidence_pairs(tasks: Iterable[Task], seen: Mapping[str, Observation], max_tokens: int) -> Iterator[MirroredPair]:
    """Pair the small bugs of each function. Where one of two has no run that `seen` its failure, the issues serve."""
    groups = defaultdict(list)
    for task in tasks:
        if task.origin and task.path and task.origin.kind in ("procedural", "hidden"):
            groups[task.path, task.base_commit, task.origin.function].append(task)
    for (folder, commit, address), bugs in groups.items():
        if len(bugs) > 1 and (function := function_at(Path(folder), commit, address)):
            for two in combinations(bugs[-BUGS_A_FUNCTION:], 2):
                pairs = _mirrored(function, two, seen)
                if pairs and max(estimate_tokens(ask(pair, "A").text) for pair in pairs) <= max_tokens:
                    yield pairs


def _mirrored(function: Function, tasks: tuple[Task, Task], seen: Mapping[str, Observation]) -> MirroredPair:
    from_runs = all(task.instance_id in seen for task in tasks)
    observed = [seen[task.instance_id] if from_runs else Observation(task.problem_statement, "") for task in tasks]
    # Issues are worded in several ways, so it is their code and values that must differ.
    facts = [each.text if from_runs else sorted(each.text.split("`")[1::2]) for each in observed]
    # One error on two inputs tells nothing either, since each bug is likely to give it on both.
    results = [None if from_runs else result_in(each.text) for each in observed]
    if facts[0] == facts[1] or (results[0] and results[0] == results[1]):
        return []
    code = masked_source(function, {number for task in tasks for number in _lines_of_fix(task.patch)})
    query = f"`{function.name}` in {function.module.path} has a bug."
    sides = [
        PairSide(
            query,
            cleaned(list(Fix.of(task.patch).as_answers())[1]),
            cleaned(f"{code}\n\nObserved:\n{each.text}"),
            Provenance(place=each.place, repo=task.repo, task=task.instance_id),
        )
        for task, each in zip(tasks, observed, strict=True)
    ]
    assert tasks[0].origin
    return mirror(sides, [side[:3] for side in sides], kind="evidence", split=tasks[0].origin.split)


def _lines_of_fix(patch: str) -> Iterator[int]:
    """Yield the numbers that the lines which a patch adds have afterwards."""
    for hunk in read_hunks(patch):
        kept = (line for line in hunk.lines if line[0] in "+ ")
        yield from (number for number, line in enumerate(kept, hunk.new_start) if line[0] == "+")


def masked_source(function: Function, hidden: set[int]) -> str:
    """Show the function with a mask for each run of `hidden` lines. Its docstring could hold the failing input."""
    node, lines = function.node, function.module.data.decode().split("\n")
    first, *rest = node.body
    docs = range(first.lineno, last_line(first) + 1) if rest and function.has_docstring else ()
    numbers = [number for number in range(node.lineno, last_line(node) + 1) if number not in docs]
    shown: list[str] = []
    for is_hidden, group in groupby(numbers, hidden.__contains__):
        own = [lines[number - 1].rstrip() for number in group]
        indent = next((line[: len(line) - len(line.lstrip())] for line in own if line), "")
        shown += [indent + PATCH_MASKED] if is_hidden else filter(None, own)
    return dedent("\n".join(shown))
