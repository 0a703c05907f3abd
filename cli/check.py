"""`ctxagent check`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from ctxagent.agent import Result, check_async
from ctxagent.agent.change import MAX_PATCH_BYTES
from ctxagent.agent.run_folder import REPORT_NAME
from ctxagent.cli import options
from ctxagent.cli.options import OUTPUT, option
from ctxagent.cli.output import Printer
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.result import show_patch, show_status, show_verdict
from ctxagent.cli.running import Interrupted, fail, reported_errors, run_interruptibly
from ctxagent.common.text import redacted_json
from ctxagent.store.secrets import redactor_for
from ctxagent.viewer.loading.catalogue import single_run
from ctxagent.viewer.reports import write_report


def check(
    repo: Annotated[str, Argument(metavar="REPO", help="A git checkout, or with --patch also a git URL.")],
    base: Annotated[
        str | None, option("REF", "The commit to compare with. By default the merge base with the default branch.")
    ] = None,
    patch: Annotated[
        str | None, option("FILE", "Check this patch on the base, and not the working tree. `-` is standard input.")
    ] = None,
    proof: Annotated[
        str | None,
        option("CMD", "A command that must fail without the fix and pass with it. By default the change's own tests."),
    ] = None,
    kind: options.Kind = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    let_in: options.LetIn = None,
    platform: options.Platform = None,
    command_timeout: Annotated[
        float | None, option("S", "The time limit for one run of the proof. By default 120.")
    ] = None,
    out: Annotated[Path | None, option("DIR", "The folder for the patch, the record and report.html.", OUTPUT)] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Check that a change fixes something and breaks nothing, in a sandbox and with no model.

    Exits 0 when it is proven or checked, 1 when it is unproven or there is no change, 2 on bad input,
    and 3 when the sandbox fails.
    """
    with reported_errors(as_json=as_json):
        config = options.read_config(
            config_file,
            settings,
            sandbox={"kind": sandbox, "platform": platform, "let_in": let_in},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret},
            agent={"kind": kind, "command_timeout": command_timeout},
        )
        secrets = redactor_for(config).values
        source = sys.stdin.buffer.read(MAX_PATCH_BYTES + 1) if patch == "-" else patch
        try:
            with ProgressDisplay(secrets) as progress:
                work = check_async(
                    repo, base=base, patch=source, proof=proof, config=config, out=out, on_event=progress
                )
                result = run_interruptibly(work)
        except Interrupted as interruption:
            fail("Interrupted. Nothing is established.", interruption.exit_code, as_json=as_json)
        write_report(single_run(str(result.out), secrets), result.out / REPORT_NAME)
    if as_json:
        print(redacted_json(result.to_json(), secrets))
    else:
        _show(Printer(secrets), result)
    raise typer.Exit(result.exit_code)


def _show(out: Printer, result: Result) -> None:
    if result.patch:
        show_patch(out, result)
        show_verdict(out, result.verdict, result.proof, result.kind)
    else:
        out.line("Nothing differs from the base. To check commits that are already on it, name an earlier --base.")
    show_status(out, result, f"{result.seconds:.0f} s")
    out.field("Report", str(result.out / REPORT_NAME))
