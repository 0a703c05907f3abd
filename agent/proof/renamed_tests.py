"""Following a test through a patch that moves it, renames it, or renames what it calls."""

import re

from ctxagent.agent.proof.failures import failure_kind
from ctxagent.agent.proof.runners import CaseResult
from ctxagent.agent.proof.sides import Tests
from ctxagent.agent.proof.split import SplitPatch, text_of
from ctxagent.store.trajectory import ProofRun

_NAME_OUTSIDE_A_STRING = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\b(?!(?:not|true|false)\b)[a-z_]\w*""", re.I
)


def successor(test: str, known: CaseResult, failure: str | None, arrivals: Tests, patch: SplitPatch) -> str | None:
    """Find the new, passing test that takes the place of one that vanished. `failure` is how it fails with the fix.

    That is one of the same name, as after a move. If the fix took away a name that the test uses, it may also be one
    that differs from it in names alone.
    """
    changed = {t: r for t, r in arrivals.items() if r.file in (known.file, *patch.changes) and r.status == "passed"}
    if heir := next((other for other in changed if _name_of(other) == _name_of(test)), None):
        return heir
    if not failure or failure_kind(ProofRun(exit_code=1, output=failure)) != "missing_name":
        return None

    def shape(name: str, result: CaseResult, *, is_old: bool) -> list[str]:
        change = patch.changes.get(result.file or "")
        text = text_of(change.before if is_old else change.after) if change else ""
        bodies = (body.partition("\n")[2] for body in _bodies(text, _name_of(name)))
        return [_NAME_OUTSIDE_A_STRING.sub(lambda found: found[1] or "_", body) for body in bodies if body]

    wanted = shape(test, known, is_old=True)
    return next((t for t, r in changed.items() if wanted and shape(t, r, is_old=False) == wanted), None)


def rewritten(tests: Tests, patch: SplitPatch) -> list[str]:
    """Of tests whose old file no longer loads, name those whose own text changed. If none did, name the files."""
    edited = [patch.changes[path] for path in patch.paths("test") if path in patch.snapshot]
    versions = [(text_of(change.before), text_of(change.after)) for change in edited]
    named = [t for t in tests if any(_bodies(old, _name_of(t)) != _bodies(new, _name_of(t)) for old, new in versions)]
    files = [change.path for change in edited if any(result.file == change.path for result in tests.values())]
    return named or files or ([change.path for change in edited] if tests else [])


def _name_of(test: str) -> str:
    """The last part of an id, without its parameters."""
    bare = re.sub(r"\[.*\]$| \(.*\)$", "", test, flags=re.S)
    last = re.split(r"::| > | - ", bare)[-1]
    return last if " " in last else last.rpartition(".")[2]


def _bodies(text: str, name: str) -> list[str]:
    """The lines from where a test is named to where the indentation comes back, in any language."""
    start = rf"""(?m)^([ \t]*)(?=\S).*(?:\b(?:def|fn|func) |['"`]){re.escape(name)}['"`(].*\n"""
    return [found[0].strip() for found in re.finditer(start + r"(?:\1[ \t]+.*\n|[ \t]*\r?\n)*", text + "\n")]
