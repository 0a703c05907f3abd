"""A patch's verdict in sentences, with the worst news first, as the terminal, report and pull request show it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from ctxagent.common.text import counted
from ctxagent.store.trajectory import Check, CheckResult, FailureKind, PatchVerdict, Proof, Support

Tone = Literal["bad", "warn", "good", "plain"]

SUPPORT_WORDS: dict[Support, str] = {
    "not_exercised": "not exercised by the proof",
    "untried": "not tried against the proof",
    "settings": "changes how tests or linters run",
    "needed": "the proof needs it",
    "test": "a test",
}
"""In the order of how much a reviewer should worry."""

_FAILURES: dict[FailureKind, tuple[Tone, str]] = {
    "assertion": ("good", "by an assertion."),
    "error": ("good", "by an error."),
    "missing_name": ("warn", "by a missing name. That shows that new code exists, and not that a bug is gone."),
    "timeout": ("warn", "only by running out of time."),
}
_REQUIRED: dict[CheckResult, tuple[Tone, str]] = {
    "passed": ("good", "It passes."),
    "failed": ("bad", "It fails with the patch, and passes without it."),
    "already_failing": ("warn", "It already fails on the base, so it says nothing of the patch."),
}


class Statement(NamedTuple):
    """`text` holds only ctxagent's own words. `details` come from the repository or the model, so show them as text."""

    tone: Tone
    label: str
    text: str
    details: Sequence[str] = ()


def statements(verdict: PatchVerdict, proof: Proof | None, kind: str) -> list[Statement]:
    found = [*_of_tests(verdict), *_of_proof(proof, kind), *_of_hunks(verdict, proof)]
    found += [statement for check in verdict.checks for statement in _of_check(check)]
    if not verdict.checks:
        found.append(Statement("warn", "Not checked", "This patch was not checked for regressions."))
    return sorted(found, key=lambda statement: get_args(Tone).index(statement.tone))


def caveat(verdict: PatchVerdict) -> str:
    """What to say beside the status, so that a success is not taken for more than it is."""
    results = {check.result for check in verdict.checks if check.kind != "earlier_proof"}
    parts = [counted(len(verdict.changed_tests), "changed test")] if verdict.changed_tests else []
    if any(check.is_broken_proof for check in verdict.checks):
        parts.append("an earlier round's proof fails now")
    if not results or "unknown" in results:
        parts.append("not fully checked")
    elif "partial" in results:
        parts.append("only part of the tests ran")
    return f" ({', '.join(parts)})" if parts else ""


def _of_tests(verdict: PatchVerdict) -> Iterator[Statement]:
    if tests := verdict.regressions:
        yield Statement("bad", "Regressions", f"The patch breaks or silences {counted(len(tests), 'test')}.", tests)
    if tests := verdict.changed_tests:
        said = f"The patch rewrites {counted(len(tests), 'test')} that the fix would break. Make sure that is right."
        yield Statement("warn", "Changed tests", said, tests)


def _of_proof(proof: Proof | None, kind: str) -> Iterator[Statement]:
    if kind == "change" and not proof:
        yield Statement("plain", "Proof", "None was asked for, since this is a change and not a fix.")
    elif not proof:
        yield Statement("bad", "Proof", "No command was shown to fail without the patch and pass with it.")
    elif not proof.proven:
        yield Statement("bad", "Proof", "It does not hold.", [proof.reason])
    elif proof.failure:
        tone, how = _FAILURES[proof.failure]
        yield Statement(tone, "Proof", f"It passes with the fix, and fails without it {how}")
    else:
        yield Statement("good", "Proof", "It fails without the fix and passes with it.")


def _of_hunks(verdict: PatchVerdict, proof: Proof | None) -> Iterator[Statement]:
    def places(support: Support) -> list[str]:
        return [f"{h.path}:{h.line}" if h.line else h.path for h in verdict.hunks if h.support == support]

    if settings := places("settings"):
        yield Statement("warn", "Settings", "The patch changes how tests or linters run.", settings)
    if not (proof and proof.proven and verdict.hunks):
        return
    needed, spare, untried = places("needed"), places("not_exercised"), places("untried")
    said = f"The proof needs {len(needed)} of the fix's {counted(len(needed + spare + untried), 'hunk')}."
    said += f" Time ran out before {len(untried)} could be tried." if untried else ""
    said += " It does not exercise these:" if spare else ""
    yield Statement("warn" if spare or untried else "good", "Hunks", said, spare)


def _of_check(check: Check) -> Iterator[Statement]:
    if check.kind == "earlier_proof":
        if check.result == "passed":
            yield Statement("good", "Earlier proof", "It still passes.", [check.command or ""])
        else:
            said = "It fails now. Make sure that the request calls for that."
            yield Statement("warn", "Earlier proof", said, [check.command or ""])
        return
    label = {"tests": "Tests", "required": "Required", "dependencies": "Dependencies"}[check.kind]
    details = [text for text in (check.command, check.not_run) if text]
    ran = "Its tests are not counted." if check.tests_run is None else f"{counted(check.tests_run, 'test')} ran."
    if check.result == "unknown":
        said = "The change of dependencies was not tested." if check.kind == "dependencies" else "Nothing is known."
        yield Statement("warn", label, "Not checked for regressions." if check.kind == "tests" else said, details)
    elif check.kind == "required":
        tone, said = _REQUIRED.get(check.result, ("warn", "Nothing is known."))
        yield Statement(tone, label, said, details)
    elif check.result == "failed":
        yield Statement("bad", label, f"The patch does not pass them. {ran}", details)
    elif check.result == "partial":
        yield Statement("warn", label, f"Only a part ran, and nothing in it broke. {ran}", details)
    else:
        yield Statement("good", label, f"Nothing that passed is broken. {ran}", details)
    if check.new_failures:
        yield Statement(
            "bad", "New failures", "These fail with the patch, and the base lacks or skips them.", check.new_failures
        )
    for tests, name, said in (
        (check.dropped, "Dropped tests", "The patch removes or skips these, although they would still pass."),
        (check.old_failures, "Old failures", "These fail on the base too, so they say nothing of the patch."),
        (check.flaky, "Flaky tests", "These pass and fail by turns, so the patch is not blamed."),
    ):
        if tests:
            yield Statement("warn", name, said, tests)
