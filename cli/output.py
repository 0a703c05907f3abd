"""Printing results and errors. Text from outside is never read as markup, and cannot control the terminal."""

import json
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from ctxagent.agent.delivery.annotated_patch import describe_region
from ctxagent.common.text import printable, redact, shortened
from ctxagent.store.trajectory import CheckedCitation, Proof, Usage

_RESULT = re.compile(r"Error\b|\b(FAILED|OK|failed|passed|failing|passing)\b")


class Printer:
    """Prints lines without `secrets`. Standard output is for a command's result, and standard error for the rest."""

    def __init__(self, secrets: Sequence[str] = (), *, stderr: bool = False, label_width: int = 10) -> None:
        self.console = Console(stderr=stderr, highlight=False)
        self._secrets = secrets
        self._label_width = label_width

    def clean(self, text: str) -> str:
        return printable(redact(text, self._secrets))

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Print one unwrapped line. Each part is a text, or a text and its style."""
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        self.console.print(Text.assemble(*((self.clean(text), style) for text, style in styled)), soft_wrap=True)

    def field(self, label: str, text: str) -> None:
        self.line((label.ljust(self._label_width), "bold"), text)

    def proof(self, proof: Proof) -> None:
        """Print a proof's command, and how it ended without the patch and with it."""
        self.field("Proof", shortened(self.clean(proof.command), 1000))
        for label, run in (("  without", proof.before), ("  with", proof.after)):
            if run:
                self.field(label, outcome_line(f"exit code {run.exit_code}", run.output))


def print_error(message: str) -> None:
    Printer(stderr=True).line(("Error: ", "bold red"), message)


def print_failure(message: str, *, as_json: bool) -> None:
    """Print an error that ends the command, and with `--json` also the result that stands for it."""
    print_error(message)
    if as_json:
        print(json.dumps({"status": "error", "steps": 0, "refusals": [], "error": message}))


def print_problems(skipped: Iterable[tuple[str, str]], warnings: Iterable[tuple[str, str]] = ()) -> None:
    """Print each input that was skipped or is suspect, with the reason."""
    messages = Printer(stderr=True)
    for label, problems in (("Skipped", skipped), ("Warning for", warnings)):
        for place, reason in problems:
            messages.line(f"{label} {place}: {reason}.")


def citation_text(citation: CheckedCitation, quote: str) -> Text:
    mark = ("✓ ", "green") if citation.verdict == "valid" else (f"✗ {citation.verdict} ", "red")
    said = quote or describe_region(citation)
    return Text.assemble(mark, (f"{printable(citation.source)} ", "cyan"), said)


def outcome_line(status: str, output: str) -> str:
    """Return `status`, followed by the last line of `output` that reads like a result."""
    lines = output.strip().split("\n")
    telling = [*filter(_RESULT.search, lines), *(line for line in lines if line.startswith(("FAILED ", "ERROR ")))]
    result = (telling or lines)[-1].strip()
    return f"{status}: {shortened(result, 200)}" if result else status


def describe_usage(usage: Usage) -> str:
    if not usage.total_tokens:
        return ""
    text = f"{usage.prompt_tokens:,} tokens in"
    if usage.cached_tokens and usage.prompt_tokens:
        text += f" ({usage.cached_tokens / usage.prompt_tokens:.0%} cached)"
    text += f", {usage.completion_tokens:,} out"
    return text if usage.cost is None else f"{text}, ${usage.cost:.2f}"
