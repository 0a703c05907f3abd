"""The view at the end of a run: the diff with its evidence, the proof, and what it took."""

import shlex
import textwrap

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ctxagent.agent import Delivery, Result
from ctxagent.agent.best_of.choice import HEADINGS, standings
from ctxagent.agent.delivery.annotated_patch import annotate
from ctxagent.agent.delivery.apply import apply_command
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.cli.live import citation_text, describe_usage, outcome_line
from ctxagent.common.text import printable, redact, shortened, some_of
from ctxagent.store.best_of import BestOfRecord
from ctxagent.store.trajectory import Proof

_DIFF_LINES_SHOWN = 300
_EVIDENCE_WIDTH = 40
_STATUS_STYLES = {"proven": "bold green", "unproven": "bold yellow", "no_patch": "bold yellow", "error": "bold red"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}
_STOPS = {
    "steps": ("It reached the step limit.", " --max-steps N"),
    "tokens": ("It reached the token limit.", " --max-tokens N"),
    "cost": ("It reached the cost limit.", " --max-cost DOLLARS"),
    "time": ("It reached the time limit.", " --max-time SECONDS"),
    "window": ("The conversation no longer fits the model's window.", " --model NAME"),
    "repeating": ("The model kept repeating itself.", ""),
    "interrupted": ("It was interrupted.", ""),
    "error": ("It was stopped by an error.", ""),
}


class Summary:
    def __init__(self, console: Console, secrets: list[str]) -> None:
        self._console = console
        self._secrets = secrets

    def show(self, result: Result, delivery: Delivery) -> None:
        if result.patch:
            self._patch(result)
        if result.summary:
            self._say("Summary", result.summary)
        if result.proof:
            self._proof(result.proof)
        if result.best_of and result.best_of.decided_by:
            self._best_of(result.best_of)
        counts = [_count(result.steps, "step"), _count(len(result.refusals), "refusal")]
        totals = "  " + ", ".join(filter(None, [*counts, describe_usage(result.usage), f"{result.seconds:.0f} s"]))
        self._console.print(Text.assemble("\n", (result.status, _STATUS_STYLES[result.status]), totals), soft_wrap=True)
        if stop := _STOPS.get(result.stop_reason):
            again = [] if result.applied or result.branch else delivery.options
            self._say(
                "Stopped",
                f"{stop[0]} To go on: ctxagent solve --resume {shlex.join([str(result.out), *again])}{stop[1]}",
            )
        for reason in dict.fromkeys(file.reason for file in result.left_out):
            paths = [file.path for file in result.left_out if file.reason == reason]
            self._say("Left out", f"{some_of(paths)}: {reason}.")
        if result.images_left_out:
            self._say("Left out", f"The model was not shown these images: {', '.join(result.images_left_out)}")
        self._say("Run", str(result.out))
        if result.applied:
            self._say("Applied", "The patch is in your checkout.")
        elif result.patch and not result.branch:
            self._say("To apply", apply_command(result))
        for label, value in (("Branch", result.branch), ("Opened", result.pull_request)):
            if value:
                self._say(label, value)

    def _patch(self, result: Result) -> None:
        """The evidence stands beside each hunk, or under it where code would have to wrap."""
        room = _DIFF_LINES_SHOWN
        for hunk in annotate(result.patch, result.evidence):
            if room <= 0:
                self._console.print(Text(f"The rest is in {PATCH_NAME}.", "dim"))
                break
            lines = self._clean(hunk.diff).split("\n")[:room]
            room -= len(lines)
            diff = Text("\n").join(Text(shortened(line, 400), _DIFF_STYLES.get(line[:1], "")) for line in lines)
            quotes = [shortened(textwrap.dedent(self._clean(c.quote or "")).strip(), 600) for c in hunk.citations]
            cited = Text("\n").join(map(citation_text, hunk.citations, quotes)) or Text("nothing cited", "dim")
            self._console.rule(Text(self._clean(hunk.path), "bold"), align="left", style="dim")
            if max(map(len, lines)) + _EVIDENCE_WIDTH < self._console.width:
                table = Table.grid(Column(ratio=1), Column(width=_EVIDENCE_WIDTH, overflow="fold"), expand=True)
                table.add_row(diff, cited)
                self._console.print(table)
            else:
                self._console.print(diff, cited, sep="\n", soft_wrap=True)
        self._console.rule(style="dim")

    def _proof(self, proof: Proof) -> None:
        self._say("Proof", shortened(proof.command, 1000))
        for label, run in (("  without", proof.before), ("  with", proof.after)):
            if run:
                self._say(label, outcome_line(f"exit code {run.exit_code}", run.output))
        if not proof.proven:
            self._say("", proof.reason)

    def _best_of(self, best_of: BestOfRecord) -> None:
        self._console.print()
        table = Table(*HEADINGS, box=None, pad_edge=False)
        for entry, row in zip(best_of.entries, standings(best_of), strict=True):
            table.add_row(*row, style="bold" if entry.attempt == best_of.winner else "")
        self._console.print(table)
        self._say("Winner", best_of.reason)
        if judge := best_of.judge:
            for said in filter(None, [judge.explanations.get(best_of.winner or 0), judge.problem]):
                self._say("Judge", shortened(" ".join(said.split()), 600))

    def _say(self, label: str, text: str) -> None:
        self._console.print(Text.assemble((f"{label:<10}", "bold"), self._clean(text)), soft_wrap=True)

    def _clean(self, text: str) -> str:
        return printable(redact(text, self._secrets))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
