"""`ctxagent check`, and the same check of another agent's turn."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from ctxagent.agent import Result, check_async
from ctxagent.agent.change import MAX_PATCH_BYTES, ChangeOnBase
from ctxagent.agent.checking import check_change
from ctxagent.agent.hooks.feedback import feedback_on
from ctxagent.agent.hooks.turn_change import read_turn
from ctxagent.agent.hooks.turns import Feedback, Turn
from ctxagent.agent.run_folder import REPORT_NAME
from ctxagent.cli import options
from ctxagent.cli.options import OUTPUT, option
from ctxagent.cli.output import Printer
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.result import show_patch, show_status, show_verdict
from ctxagent.cli.running import Interrupted, fail, reported_errors, run_interruptibly
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.files import remove_tree
from ctxagent.common.text import printable, redacted_json
from ctxagent.store.config_sources import load_config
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


def check_turn(turn: Turn, kind: str, timeout: int) -> Feedback | None:
    """Check what an agent changed in one turn, and write the report. None if that is nothing."""
    config, found = load_config(overrides={"agent": {"kind": kind}}), list[ChangeOnBase]()

    def read(stack: contextlib.ExitStack, leave_out: Sequence[Path], let_in: Sequence[str]) -> ChangeOnBase:
        found.append(read_turn(turn, stack, leave_out, let_in))
        return found[0]

    try:
        with explained_os_errors():
            result = run_interruptibly(asyncio.wait_for(check_change(read, config), timeout))
    except TimeoutError:
        cure = "Install the hook again with a longer --timeout, or lower `budget` under `[checks]` in ctxagent.toml."
        raise CtxagentError(f"The check took over {timeout} s. {cure}") from None
    except Interrupted as interruption:
        raise SystemExit(interruption.exit_code) from None  # The turn stays open, so the next stop checks it.
    except CtxagentError as error:
        raise CtxagentError(redactor_for(config).for_publishing(str(error))) from error
    if not result.patch:
        remove_tree(result.out)
        return Feedback("no verdict", printable("\n".join(found[0].notes)), "") if found[0].notes else None
    redactor = redactor_for(config, found[0].secrets)
    write_report(single_run(str(result.out), redactor.values), result.out / REPORT_NAME)
    return feedback_on(result, found[0].notes, redactor.for_model)


def _show(out: Printer, result: Result) -> None:
    if result.patch:
        show_patch(out, result)
        show_verdict(out, result.verdict, result.proof, result.kind)
    else:
        out.line("Nothing differs from the base. To check commits that are already on it, name an earlier --base.")
    show_status(out, result, f"{result.seconds:.0f} s")
    out.field("Report", str(result.out / REPORT_NAME))
