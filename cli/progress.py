"""The progress display that every command uses. It writes to standard error."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from ctxagent.agent import Event, FromAttempt, Notice
from ctxagent.cli.output import Printer, citation_text, describe_usage, outcome_line
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import printable, shortened
from ctxagent.models.chat import arguments_of
from ctxagent.store.evaluation import Outcome
from ctxagent.store.trajectory import Fold, Reply, Step, ToolCall, Usage

_SECONDS_BETWEEN_LOGGED_STATUSES = 10


class ProgressDisplay(Printer):
    """Shows events, counts and what is happening now. Pass it wherever a listener for events is wanted.

    On a terminal, the last line holds a spinner, a bar if there is a total, and the status.
    In a log, the status is written only when nothing else has been for some seconds.
    With `interactive`, the user types the steps, so neither they nor the spinner are shown.
    """

    def __init__(self, secrets: Sequence[str] = (), *, status: str = "", interactive: bool = False) -> None:
        super().__init__(secrets, stderr=True)
        self._redactor = Redactor(secrets)
        self._interactive = interactive
        self._status = status
        self._done = 0
        self._total: int | None = None
        self._usage = Usage()
        self._started = self._last_line = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=self.console, get_renderable=self._render, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self.console.is_terminal and not self._interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def __call__(self, event: Event, prefix: str = "") -> None:
        """Show an event. In a best-of-N run, `prefix` names the attempt."""
        if isinstance(event, FromAttempt):
            self(event.event, f"#{event.attempt:<2} ")
        elif isinstance(event, Notice) and event.transient:
            self.status(prefix + event.text)
        elif isinstance(event, Notice):
            self.line((prefix + event.text, "dim"))
        elif isinstance(event, Fold):
            self._cropped_line(prefix, Text(f"     Folded {len(event.folded)} old replies to make room.", "dim"))
        elif not self._interactive:
            for line in self._step_lines(event):
                self._cropped_line(prefix, line)
            self._usage += event.turn.usage
            self.status(f"{prefix}Step {event.number + 1}  {describe_usage(self._usage)}")

    def status(self, text: str) -> None:
        """Say what is happening now, in place of the last status."""
        self._status = text
        if not self._live.is_started and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LOGGED_STATUSES:
            self.line((self._counter() + self._one_line(text), "dim"))

    def count(self, label: str, done: int, total: int | None = None) -> None:
        """Say how far the work that `label` names has come."""
        self._done, self._total = done, total
        self.status(label)

    def advance(self) -> None:
        """Count one more piece of the work as done."""
        self.count(self._status, self._done + 1, self._total)

    def outcome(self, outcome: Outcome) -> None:
        """Show how an attempt at a task ended. It counts as done once there is a total."""
        if self._total:
            self._done += 1
        if outcome.status != "no_prediction":
            style = "green" if outcome.status == "resolved" else "yellow" if outcome.is_graded else "red"
            name = f"{outcome.instance_id} #{outcome.attempt}" if outcome.attempt > 1 else outcome.instance_id
            detail = shortened(" ".join(self.clean(outcome.detail).split()), 400)
            self.line((self._counter(), "dim"), (outcome.status, style), f" {name}  {detail}".rstrip())

    def clean(self, text: str) -> str:
        """Hide whatever looks like a secret too, since progress ends up in logs that others read."""
        return printable(self._redactor.for_publishing(text))

    def line(self, *parts: str | tuple[str, str]) -> None:
        super().line(*parts)
        self._last_line = time.monotonic()

    def _counter(self) -> str:
        if self._total:
            return f"[{self._done:,}/{self._total:,}] "
        return f"[{self._done:,}] " if self._done else ""

    def _render(self) -> Table:
        elapsed = timedelta(seconds=int(time.monotonic() - self._started))
        cells: list[RenderableType] = [self._spinner, Text(str(elapsed), "dim")]
        if self._total:
            cells.append(ProgressBar(self._total, self._done, width=20))
        grid = Table.grid(*(Column() for _ in cells), Column(ratio=1, no_wrap=True), padding=(0, 1), expand=True)
        grid.add_row(*cells, Text(self._counter() + self._one_line(self._status), "dim"))
        return grid

    def _step_lines(self, step: Step) -> list[Text]:
        lines = []
        if thought := step.turn.text.partition("<action>")[0].rpartition("</think>")[2].strip():
            lines.append(self._detail(thought, "italic dim"))
        if not step.replies:
            lines.append(self._detail(f"Step {step.number} held no action.", "yellow"))
        for call, reply in zip(step.turn.calls, step.replies, strict=False):
            lines += self._call_lines(call, reply)
        return lines

    def _call_lines(self, call: ToolCall, reply: Reply) -> list[Text]:
        arguments = arguments_of(call)
        subject = self._one_line(str(arguments.get("command") or arguments.get("path") or arguments.get("proof") or ""))
        lines = [Text.assemble((f"{reply.id:>4} ", "cyan"), (f"{self._one_line(call.name):<7}", "bold"), subject)]
        lines += [Text("     ") + citation_text(each, self._one_line(each.quote or "")) for each in reply.citations]
        if reply.findings and reply.tool != "submit":
            finding = reply.findings[0]
            outcome = "refused" if reply.undone else "warning"
            lines.append(self._detail(f"{outcome} ({finding.code}): {finding.message}", "red"))
        elif patched := [change.path for change in reply.changes if change.role == "patch"]:
            lines.append(self._detail(f"changed {', '.join(patched)}", "green"))
        first_line = self._one_line(reply.text.partition("\n")[0].removeprefix(f"[{reply.id}] "))
        if reply.exit_code and not reply.undone:
            lines.append(self._detail(outcome_line(first_line, reply.shown_output.partition("\n")[2]), "yellow"))
        elif reply.tool == "submit" or reply.image_left_out or first_line.startswith("Error:"):
            holds = not reply.verdict.breaks_something if reply.verdict else reply.proof is not None
            holds = holds and not reply.findings and (reply.proof is None or reply.proof.proven)
            lines.append(self._detail(first_line, "green" if holds else "yellow"))
        return lines

    def _detail(self, text: str, style: str) -> Text:
        return Text(f"     {self._one_line(text)}", style)

    def _one_line(self, text: str) -> str:
        return " ".join(self.clean(text).split())[:240]

    def _cropped_line(self, prefix: str, text: Text) -> None:
        text = Text.assemble((prefix, "magenta"), text)
        self.console.print(text, no_wrap=True, overflow="ellipsis", soft_wrap=not self.console.is_terminal)
        self._last_line = time.monotonic()
