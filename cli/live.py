"""The view of a run while it goes. All text from outside is wrapped in `Text`, so it is never read as markup."""

import re
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ctxagent.agent import Event, FromAttempt, Notice
from ctxagent.agent.delivery.annotated_patch import describe_region
from ctxagent.agent.policies.text_form import arguments_of
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import printable, shortened
from ctxagent.store.trajectory import CheckedCitation, Fold, Reply, Step, ToolCall, Usage

_SECONDS_BETWEEN_LOGGED_NOTICES = 10
_RESULT = re.compile(r"Error\b|\b(FAILED|OK|failed|passed|failing|passing)\b")


class LiveView:
    """On a terminal a spinner says what is happening now. In a log, that is written every few seconds."""

    def __init__(self, console: Console, secrets: list[str], *, show_steps: bool = True) -> None:
        self._console = console
        self._redactor = Redactor(secrets)
        self._show_steps = show_steps
        self._spinner = Spinner("dots", style="cyan")
        animated = console.is_terminal and show_steps
        self._live = Live(self._spinner, console=console, transient=True, redirect_stdout=False) if animated else None
        self._usage = Usage()
        self._attempt = ""
        self._last_logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, FromAttempt):
            self._attempt = f"#{event.attempt:<2} "
            self(event.event)
            self._attempt = ""
        elif isinstance(event, Notice) and event.transient:
            self._status(event.text)
        elif isinstance(event, Notice):
            self._console.print(Text(self._attempt + self._clean(event.text), "dim"), soft_wrap=True)
        elif isinstance(event, Fold):
            self._line(Text(f"     Folded {len(event.folded)} old replies to make room.", "dim"))
        elif self._show_steps:
            self._step(event)

    def _status(self, text: str) -> None:
        if self._live:
            self._spinner.update(text=Text(self._one_line(text)[: self._console.width - 3], "dim"))
        elif time.monotonic() - self._last_logged > _SECONDS_BETWEEN_LOGGED_NOTICES:
            self._line(Text(self._one_line(text), "dim"))

    def _step(self, step: Step) -> None:
        if thought := step.turn.text.partition("<action>")[0].rpartition("</think>")[2].strip():
            self._line(Text(f"     {self._one_line(thought)}", "italic dim"))
        if not step.replies:
            self._line(Text(f"     Step {step.number} held no action.", "yellow"))
        for call, reply in zip(step.turn.calls, step.replies, strict=False):
            self._reply(call, reply)
        self._usage += step.turn.usage
        if self._live:
            self._status(f"{self._attempt}Step {step.number + 1}  {describe_usage(self._usage)}")

    def _reply(self, call: ToolCall, reply: Reply) -> None:
        arguments = arguments_of(call)
        subject = self._one_line(str(arguments.get("command") or arguments.get("path") or arguments.get("proof") or ""))
        self._line(Text.assemble((f"{reply.id:>4} ", "cyan"), (f"{self._one_line(call.name):<7}", "bold"), subject))
        for citation in reply.citations:
            self._line(Text("     ") + citation_text(citation, self._one_line(citation.quote or "")))
        first_line = self._one_line(reply.text.partition("\n")[0].removeprefix(f"[{reply.id}] "))
        if reply.findings and reply.tool != "submit":
            finding = reply.findings[0]
            outcome = "refused" if reply.undone else "warning"
            self._line(Text(f"     {outcome} ({finding.code}): {self._one_line(finding.message)}", "red"))
        elif patched := [change.path for change in reply.changes if change.role == "patch"]:
            self._line(Text(f"     changed {self._one_line(', '.join(patched))}", "green"))
        if reply.exit_code and not reply.undone:
            outcome = outcome_line(first_line, reply.shown_output.partition("\n")[2])
            self._line(Text(f"     {self._one_line(outcome)}", "yellow"))
        elif reply.tool == "submit" or reply.image_left_out or first_line.startswith("Error:"):
            self._line(Text(f"     {first_line}", "green" if reply.proof and reply.proof.proven else "yellow"))

    def _line(self, text: Text) -> None:
        text = Text.assemble((self._attempt, "magenta"), text)
        self._console.print(text, no_wrap=True, overflow="ellipsis", soft_wrap=not self._console.is_terminal)
        self._last_logged = time.monotonic()

    def _clean(self, text: str) -> str:
        return printable(self._redactor.for_publishing(text))

    def _one_line(self, text: str) -> str:
        return " ".join(self._clean(text).split())[:240]


def citation_text(citation: CheckedCitation, quote: str) -> Text:
    mark = ("✓ ", "green") if citation.verdict == "valid" else (f"✗ {citation.verdict} ", "red")
    said = quote or describe_region(citation)
    return Text.assemble(mark, (f"{printable(citation.source)} ", "cyan"), said)


def outcome_line(status: str, output: str) -> str:
    """`status`, with the last line of `output` that reads like a result."""
    lines = output.strip().split("\n")
    telling = next(filter(_RESULT.search, reversed(lines)), lines[-1]).strip()
    return f"{status}: {shortened(telling, 200)}" if telling else status


def describe_usage(usage: Usage) -> str:
    if not usage.total_tokens:
        return ""
    cached = (
        f" ({usage.cached_tokens / usage.prompt_tokens:.0%} cached)"
        if usage.cached_tokens and usage.prompt_tokens
        else ""
    )
    cost = "" if usage.cost is None else f", ${usage.cost:.2f}"
    return f"{usage.prompt_tokens:,} tokens in{cached}, {usage.completion_tokens:,} out{cost}"
