"""`ctxagent verify`, and its report."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ctxagent.agent.delivery.sharing import find_run
from ctxagent.agent.verify.report import Remark, Verification
from ctxagent.agent.verify.verify import Reviewer
from ctxagent.agent.verify.verify import verify as verify_run
from ctxagent.cli import options
from ctxagent.cli.options import SANDBOX, flag, option
from ctxagent.cli.output import Printer
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.result import show_verdict
from ctxagent.cli.running import Interrupted, fail, reported_errors, run_interruptibly
from ctxagent.common.text import counted, redacted_json, shortened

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
    "verified": ("bold green", "The patch is what the calls produce, and its citations and its verdict hold."),
    "unsupported": ("bold yellow", "The record is true, but the patch lacks evidence or a proof."),
    "unconfirmed": ("bold yellow", "Part of the record did not come again. It was edited, or this machine differs."),
    "contradicted": ("bold red", "The record, or the patch, is not what these calls give on this tree."),
}


def verify(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder, or `last`.")],
    repo: Annotated[
        str | None,
        Option("--repo", metavar="REPO", help="Your checkout, or a git URL. By default the run's own folder."),
    ] = None,
    issue: Annotated[
        str | None,
        Option("--issue", metavar="ISSUE", help="Your own copy of the issue. Without it, the recorded one is trusted."),
    ] = None,
    attach: Annotated[list[Path] | None, option("IMAGE", "An image of --issue. Repeatable.")] = None,
    cited_only: Annotated[
        bool, flag("--cited-only", "Let outputs differ, as long as the citations and the proof hold.")
    ] = False,
    allow_setup: Annotated[
        bool, flag("--allow-setup", "Run the run's own set-up and image, with network.", SANDBOX)
    ] = False,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    platform: options.Platform = None,
    command_timeout: Annotated[
        float | None, option("S", "The time limit for one command. By default the run's own.", SANDBOX)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Check a run's citations, patch and proof again, in a fresh sandbox and with no model.

    Exits 0 when they all hold, 1 when something does not, 2 on bad input, and 3 when the sandbox fails.
    """
    with reported_errors(as_json=as_json):
        config = options.read_config(
            config_file,
            settings,
            sandbox={"kind": sandbox, "platform": platform},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret},
            agent={"command_timeout": command_timeout},
        )
        reviewer = Reviewer(
            config=config,
            repo=repo,
            issue=None if issue is None else options.issue_source(issue),
            attach=attach or (),
            allow_setup=allow_setup,
            cited_only=cited_only,
        )
        try:
            with ProgressDisplay(config.model.secrets) as progress:
                result = run_interruptibly(verify_run(find_run(run), reviewer, progress))
        except Interrupted as interruption:
            fail("Interrupted. Nothing is verified.", interruption.exit_code, as_json=as_json)
    if as_json:
        print(redacted_json(result.model_dump(), config.model.secrets))
    else:
        _show(_OneLinePrinter(config.model.secrets), result)
    raise typer.Exit(result.exit_code)


class _OneLinePrinter(Printer):
    """Keeps text from the record on the line that it belongs to, so that it cannot pass for a verdict."""

    def clean(self, text: str) -> str:
        return super().clean(text).replace("\n", "⏎")


def _show(out: Printer, result: Verification) -> None:
    for kind in _MARKS:
        remarks = [remark for remark in result.remarks if remark.kind == kind]
        for remark in remarks[:_REMARKS_OF_A_KIND]:
            _show_remark(out, remark)
        if more := remarks[_REMARKS_OF_A_KIND:]:
            out.line((f"  {len(more)} more of this kind. --json has them all.", "dim"))
    if result.remarks:
        out.line()
    if result.checked_against:
        _show_totals(out, result)
    style, meaning = _VERDICTS[result.status]
    out.line((result.status, style), f"  {meaning}")
    if result.status == "unconfirmed" and {remark.kind for remark in result.remarks} <= {"differs", "varies"}:
        out.line(("The patch, its citations and its proof do hold. --cited-only asks for no more.", "dim"))


def _show_remark(out: Printer, remark: Remark) -> None:
    mark, style = _MARKS[remark.kind]
    out.line((f"{mark} ", style), (f"{remark.where} ", "cyan"), remark.message)
    for label, lines in (("recorded", remark.recorded), ("replayed", remark.replayed)):
        for line in lines[:_LINES_OF_A_SIDE]:
            out.line((f"    {label}  ", "dim"), shortened(out.clean(line), 200))
        if more := lines[_LINES_OF_A_SIDE:]:
            out.line((f"    {label}  and {len(more)} more", "dim"))


def _show_totals(out: Printer, result: Verification) -> None:
    cited = result.citations
    citations = f"{cited.reproduced} of {cited.total} reproduced"
    if cited.on_trust:
        citations += f", and {cited.on_trust} of the issue or a request as recorded (--issue checks the issue)"
    out.field("Tree", result.checked_against or "")
    out.field("Sandbox", result.environment or "")
    out.field("Replayed", counted(result.calls, "call"))
    out.field("Patch", "the same, byte for byte" if result.patch_matches else "not the same")
    out.field("Citations", citations if cited.total else "none")
    show_verdict(out, result, result.proof, result.kind)
    for note in result.notes:
        out.field("Note", note)
    for index, part in enumerate(result.unchecked):
        out.field("" if index else "Unchecked", part.what)
    out.line()
