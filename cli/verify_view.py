"""The view of a verification. Text from the record stays on lines of its own, so it cannot pass for a verdict."""

from rich.console import Console
from rich.text import Text

from ctxagent.agent.verify.report import Remark, Verification
from ctxagent.cli.live import outcome_line
from ctxagent.common.text import printable, redact, shortened

_REMARKS_OF_A_KIND = 8
_LINES_OF_A_SIDE = 4
_MARKS = {
    "contradicted": ("✗", "red"),
    "unconfirmed": ("?", "yellow"),
    "differs": ("≠", "yellow"),
    "unsupported": ("!", "yellow"),
    "varies": ("~", "dim"),
}
_VERDICTS = {
    "verified": ("bold green", "The patch is what the calls produce, its citations hold, and so does its proof."),
    "unsupported": ("bold yellow", "The record is true, but the patch lacks evidence or a proof."),
    "unconfirmed": ("bold yellow", "Part of the record did not come again. It was edited, or this machine differs."),
    "contradicted": ("bold red", "The record, or the patch, is not what these calls give on this tree."),
}


class VerificationView:
    def __init__(self, console: Console, secrets: list[str]) -> None:
        self._console = console
        self._secrets = secrets

    def show(self, result: Verification) -> None:
        for kind in _MARKS:
            remarks = [remark for remark in result.remarks if remark.kind == kind]
            for remark in remarks[:_REMARKS_OF_A_KIND]:
                self._remark(remark)
            if more := remarks[_REMARKS_OF_A_KIND:]:
                self._print((f"  {len(more)} more of this kind. --json has them all.", "dim"))
        if result.remarks:
            self._console.print()
        if result.checked_against:
            self._totals(result)
        style, meaning = _VERDICTS[result.status]
        self._print((result.status, style), (f"  {meaning}", ""))
        kinds = {remark.kind for remark in result.remarks}
        if result.status == "unconfirmed" and kinds <= {"differs", "varies"}:
            self._print(("The patch, its citations and its proof do hold. --cited-only asks for no more.", "dim"))

    def _remark(self, remark: Remark) -> None:
        mark, style = _MARKS[remark.kind]
        self._print((f"{mark} ", style), (f"{remark.where} ", "cyan"), (remark.message, ""))
        for label, lines in (("recorded", remark.recorded), ("replayed", remark.replayed)):
            for line in lines[:_LINES_OF_A_SIDE]:
                self._print((f"    {label}  ", "dim"), (shortened(redact(line, self._secrets), 200), ""))
            if more := lines[_LINES_OF_A_SIDE:]:
                self._print((f"    {label}  and {len(more)} more", "dim"))

    def _totals(self, result: Verification) -> None:
        cited = result.citations
        trusted = f", and {cited.on_trust} of the issue as recorded (--issue and --attach check those too)"
        trusted = trusted if cited.on_trust else ""
        self._say("Tree", result.checked_against or "")
        self._say("Sandbox", result.environment or "")
        self._say("Replayed", f"{result.calls} call{'' if result.calls == 1 else 's'}")
        self._say("Patch", "the same, byte for byte" if result.patch_matches else "not the same")
        self._say("Citations", f"{cited.reproduced} of {cited.total} reproduced{trusted}" if cited.total else "none")
        self._say("Proof", shortened(result.proof.command, 1000) if result.proof else "none")
        if proof := result.proof:
            for label, run in (("  without", proof.before), ("  with", proof.after)):
                if run:
                    self._say(label, outcome_line(f"exit code {run.exit_code}", run.output))
            if not proof.proven:
                self._say("", proof.reason)
        for note in result.notes:
            self._say("Note", note)
        for index, part in enumerate(result.unchecked):
            self._say("" if index else "Unchecked", part.what)
        self._console.print()

    def _say(self, label: str, text: str) -> None:
        self._print((f"{label:<10}", "bold"), (text, ""))

    def _print(self, *parts: tuple[str, str]) -> None:
        cleaned = ((printable(redact(text, self._secrets)).replace("\n", "⏎"), style) for text, style in parts)
        self._console.print(Text.assemble(*cleaned), soft_wrap=True)
