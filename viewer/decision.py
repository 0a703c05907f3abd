"""The top of a run's page, which answers "can I merge this?". It only words what the run's record says."""

from collections.abc import Iterator
from typing import NamedTuple, get_args

from ctxagent.agent.proof.statements import Statement, Tone, statements
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.text import counted
from ctxagent.store.trajectory import End, FailureKind
from ctxagent.viewer import wording
from ctxagent.viewer.records import RunView

_FAILURES: dict[FailureKind | None, str] = {
    "assertion": "fails an assertion without the fix",
    "error": "crashes without the fix",
    "missing_name": "but only a name was missing",
    "timeout": "but only time ran out",
    None: "fails without the fix",
}


class Answer(NamedTuple):
    """The answer to one of the questions that a reviewer has of every patch."""

    question: str
    tone: Tone
    text: str
    remark: str = ""


class Decision(NamedTuple):
    """`concerns` are all that the reviewer should look at, the worst first. Without a verdict there are no answers."""

    tone: Tone
    headline: str
    reason: str
    answers: tuple[Answer, ...] = ()
    concerns: tuple[Statement, ...] = ()


def decide(run: RunView) -> Decision:
    concerns = tuple(sorted(_concerns(run), key=lambda each: get_args(Tone).index(each.tone)))
    if not (end := run.end) or not run.hunks:
        return Decision(*_without_verdict(run), concerns=concerns)
    answers = _proof(end), _regressions(end), _changed_tests(run, end), _not_run(end), _left_out(end)
    return Decision(*_headline(run, end, concerns), answers, concerns)


def _headline(run: RunView, end: End, concerns: tuple[Statement, ...]) -> tuple[Tone, str, str]:
    if end.regressions:
        return "bad", "Do not merge this", f"It breaks or silences {counted(len(end.regressions), 'test')}."
    if end.breaks_something:
        return "bad", "Do not merge this", "A check fails with it."
    if wording.tone(run.row.grade) == "bad":
        return "bad", "Do not merge this", f"The task's own tests graded it {wording.words(run.row.grade)}."
    if end.status not in ("proven", "checked"):
        why = "The run ended in an error." if end.status == "error" else "Nothing shows that this patch does its job."
        return "bad", "Not proven", why
    done = "The fix is proven" if end.status == "proven" else "The change is checked"
    if concerns:
        return "warn", "Look before you merge", f"{done}, with {counted(len(concerns), 'thing')} for you to judge."
    return "good", "Ready for your review", f"{done}, and no test that passed before is broken."


def _without_verdict(run: RunView) -> tuple[Tone, str, str]:
    status = run.row.status
    if status == "altered":
        what = "was changed after the run" if run.patch else "was removed or emptied after the run"
        return "bad", "Not the patch that was tested", f"{PATCH_NAME} {what}, so the run's verdict says nothing of it."
    if status == "damaged":
        return "bad", "No verdict", "The run's record cannot be read."
    if status == "unfinished":
        return (
            "warn",
            "No verdict yet",
            "This run is still going, or was killed. `solve --resume` continues a killed run.",
        )
    if not run.hunks:
        return "plain", "Nothing to merge", "This run has no patch."
    tone: Tone = "bad" if wording.tone(run.row.grade) == "bad" else "warn"
    return tone, "No verdict", "Another agent made this patch. `ctxagent check --patch` proves and checks it."


def _concerns(run: RunView) -> Iterator[Statement]:
    end = run.end
    if later := [f"Round {each.number}: {each.request}" for each in run.rounds if each.when == "later"]:
        yield Statement("warn", "Revised", "A later round goes on from this patch. You may want that one.", later)
    if end and run.hunks:
        # With regressions, a failed run of the tests is the same news twice.
        repeated = ("bad", "Tests") if end.regressions else None
        found = statements(end, end.proof, end.kind)
        yield from (each for each in found if each.tone in ("bad", "warn") and each[:2] != repeated)
        if run.evidence_mode in ("warn", "off"):
            how = "was off" if run.evidence_mode == "off" else "only gave warnings"
            yield Statement("warn", "Evidence", f"The gate {how}, so a hunk may rest on nothing that the model saw.")
    if end and end.left_out:
        files = [f"{each.path} ({each.reason})" for each in end.left_out]
        yield Statement("warn", "Left out", "The model made these files, and they are not in the patch.", files)
    if silenced := _silenced_by_its_lines(run):
        yield Statement("warn", "Removed tests", "By its lines, the patch removes or skips tests.", silenced)


def _silenced_by_its_lines(run: RunView) -> list[str]:
    """List the hunks that look like removing or skipping tests, unless a run of the tests has named those already."""
    if run.end and (run.end.regressions or any(check.dropped for check in run.end.checks)):
        return []
    found = (f"{hunk.path}: {label.text}" for hunk in run.hunks for label in hunk.labels if label.tone == "bad")
    return list(dict.fromkeys(found))


def _tests_run(end: End) -> list[int | None]:
    """Count the tests of each test command from which something was learnt."""
    return [check.tests_run for check in end.checks if check.kind == "tests" and check.result != "unknown"]


def _proof(end: End) -> Answer:
    if not (proof := end.proof):
        is_change = end.kind == "change"
        return (
            Answer("Proof", "plain", "Not asked for", "a change, not a fix")
            if is_change
            else Answer("Proof", "bad", "None")
        )
    if not proof.proven:
        return Answer("Proof", "bad", "Does not hold")
    is_weak = proof.failure in ("missing_name", "timeout")
    return Answer("Proof", "warn" if is_weak else "good", "Holds", _FAILURES[proof.failure])


def _regressions(end: End) -> Answer:
    counts = _tests_run(end)
    ran = f"of {counted(sum(filter(None, counts)), 'test')} that ran" if all(counts) else "by the tests' exit code"
    if end.regressions:
        return Answer("Regressions", "bad", counted(len(end.regressions), "test"), "broken or silenced")
    if end.breaks_something:
        return Answer("Regressions", "bad", "A check fails", "with the patch")
    if not counts or set(counts) == {0}:
        return Answer("Regressions", "warn", "Unknown", "no existing test ran")
    return Answer("Regressions", "good", "None", ran)


def _changed_tests(run: RunView, end: End) -> Answer:
    dropped = sum(len(check.dropped) for check in end.checks)
    kinds = {"rewritten": len(end.changed_tests), "dropped": dropped}
    if total := sum(kinds.values()):
        how = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        return Answer("Changed tests", "warn", counted(total, "test"), how)
    if any(label.tone == "bad" for hunk in run.hunks for label in hunk.labels):
        return Answer("Changed tests", "warn", "Some", "removed or skipped")
    if not _tests_run(end):
        return Answer("Changed tests", "warn", "Unknown", "no existing test ran")
    return Answer("Changed tests", "good", "None", "no expectation is rewritten")


def _not_run(end: End) -> Answer:
    if not _tests_run(end):
        return Answer("Not run", "warn", "The tests", "so nothing is known of them")
    gaps = [check for check in end.checks if check.result in ("partial", "unknown") and check.kind != "earlier_proof"]
    if any(check.kind == "tests" for check in gaps):
        return Answer("Not run", "warn", "Some tests")
    if gaps:
        return Answer("Not run", "warn", counted(len(gaps), "check"))
    if untried := sum(hunk.support == "untried" for hunk in end.hunks):
        return Answer("Not run", "warn", counted(untried, "hunk"), "not tried against the proof")
    if skipped := sum(check.patched.skipped or 0 for check in end.checks if check.patched):
        return Answer("Not run", "plain", counted(skipped, "test"), "skipped by the suite itself")
    return Answer("Not run", "good", "Nothing", "every check ran in full")


def _left_out(end: End) -> Answer:
    if end.left_out:
        return Answer("Left out", "warn", counted(len(end.left_out), "file"), "made, and not in the patch")
    return Answer("Left out", "good", "Nothing", "the patch has every file")
