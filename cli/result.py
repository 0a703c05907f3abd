"""Showing what a run or `check` came to: the patch with what stands behind each hunk, and the verdict."""

import textwrap
from collections.abc import Iterable

from rich.table import Column, Table
from rich.text import Text

from ctxagent.agent.delivery.annotated_patch import AnnotatedHunk, annotate
from ctxagent.agent.proof.statements import SUPPORT_WORDS, caveat, statements
from ctxagent.agent.result import SUCCESSES, Result, Round
from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME
from ctxagent.cli.output import Printer, citation_text
from ctxagent.common.diffs import touched_paths
from ctxagent.common.text import shortened, some_of
from ctxagent.store.config import PatchKind
from ctxagent.store.trajectory import PatchVerdict, Proof

_STATUS_STYLES = {
    "proven": "bold green",
    "checked": "bold green",
    "unproven": "bold yellow",
    "no_patch": "bold yellow",
    "error": "bold red",
}

_DIFF_LINES_SHOWN = 300
_DETAILS_SHOWN = 10
_OUTPUT_LINES_SHOWN = 20
_EVIDENCE_WIDTH = 40
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}
_MARKS = {"bad": ("✗", "red"), "warn": ("!", "yellow"), "good": ("✓", "green"), "plain": ("·", "dim")}


def show_patch(out: Printer, result: Result) -> None:
    """Print each hunk with what stands behind it: beside it, or under it where the code would have to wrap."""
    _show_hunks(out, annotate(result.patch, result.evidence, result.hunks), PATCH_NAME, has_a_model=result.steps > 0)


def show_round(out: Printer, this: Round, patch: bytes) -> None:
    """Print what a later round has changed, which its reviewer has not seen yet, and name the whole patch's files."""
    last = f"round {this.number - 1}" if this.earlier_run else "the pull request's head"
    if this.interdiff:
        out.line((f"Round {this.number}: what changed since {last}", "bold"))
        _show_hunks(out, annotate(this.interdiff, this.evidence), INTERDIFF_NAME, has_a_model=True)
    else:
        out.line((f"Round {this.number}: nothing changed since {last}.", "bold yellow"))
    if patch:
        out.field("Patch", f"The verdict is on all of {PATCH_NAME}, which changes {some_of(touched_paths(patch))}.")


def _show_hunks(out: Printer, hunks: Iterable[AnnotatedHunk], file_name: str, *, has_a_model: bool) -> None:
    room = _DIFF_LINES_SHOWN
    for hunk in hunks:
        if room <= 0:
            out.line((f"The rest is in {file_name}.", "dim"))
            break
        lines = out.clean(hunk.diff).split("\n")[:room]
        room -= len(lines)
        diff = Text("\n").join(Text(shortened(line, 400), _DIFF_STYLES.get(line[:1], "")) for line in lines)
        behind = _behind(out, hunk, has_a_model=has_a_model)
        out.console.rule(Text(out.clean(hunk.path), "bold"), align="left", style="dim")
        if max(map(len, lines)) + _EVIDENCE_WIDTH < out.console.width:
            table = Table.grid(Column(ratio=1), Column(width=_EVIDENCE_WIDTH, overflow="fold"), expand=True)
            table.add_row(diff, behind)
            out.console.print(table)
        else:
            out.console.print(diff, behind, sep="\n", soft_wrap=True)
    out.console.rule(style="dim")


def show_verdict(out: Printer, verdict: PatchVerdict, proof: Proof | None, kind: PatchKind) -> None:
    """Print the verdict with the worst news first, and then the proof's runs."""
    for statement in statements(verdict, proof, kind):
        mark, style = _MARKS[statement.tone]
        out.line((f"{mark} {statement.label}: ", f"bold {style}"), statement.text)
        for detail in statement.details[:_DETAILS_SHOWN]:
            out.line("    ", shortened(" ".join(out.clean(detail).split()), 400))
        if more := statement.details[_DETAILS_SHOWN:]:
            out.line((f"    and {len(more):,} more. --json has them all.", "dim"))
    for check in verdict.checks:
        for line in check.output.splitlines()[:_OUTPUT_LINES_SHOWN] if check.result == "failed" else ():
            out.line(("  │ ", "red"), (shortened(out.clean(line), 200), "dim"))
    if proof and proof.command:
        out.proof(proof)


def show_status(out: Printer, result: Result, totals: str) -> None:
    gaps = caveat(result.verdict) if result.status in SUCCESSES else ""
    out.line("\n", (result.status, _STATUS_STYLES[result.status]), (gaps, "yellow"), f"  {totals}")


def _behind(out: Printer, hunk: AnnotatedHunk, *, has_a_model: bool) -> Text:
    quotes = [shortened(textwrap.dedent(out.clean(c.quote or "")).strip(), 600) for c in hunk.citations]
    lines = list(map(citation_text, hunk.citations, quotes))
    if has_a_model and not lines:
        lines.append(Text("nothing cited", "dim"))
    for support in hunk.support:
        lines.append(Text(SUPPORT_WORDS[support], {"needed": "green", "test": "dim"}.get(support, "yellow")))
    return Text("\n").join(lines)
