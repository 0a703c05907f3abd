"""`ctxagent verify`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.agent.delivery.sharing import find_run
from ctxagent.agent.verify import verify as verifying
from ctxagent.cli import options
from ctxagent.cli.issue_argument import issue_source
from ctxagent.cli.live import LiveView
from ctxagent.cli.options import SANDBOX
from ctxagent.cli.running import Interrupted, messages, print_failure, reported_errors, run_interruptibly
from ctxagent.cli.verify_view import VerificationView
from ctxagent.common.text import redacted_json
from ctxagent.store import load_config


def verify(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder, or `last`.")],
    repo: Annotated[
        str | None,
        Option("--repo", metavar="REPO", help="Your checkout, or a git URL. By default the run's own folder."),
    ] = None,
    issue: Annotated[
        str | None,
        Option(
            "--issue", metavar="ISSUE", help="Your own copy, as for `solve`. Without it, the recorded one is trusted."
        ),
    ] = None,
    attach: Annotated[list[Path] | None, Option(metavar="IMAGE", help="An image of --issue. Repeatable.")] = None,
    cited_only: Annotated[
        bool, Option("--cited-only", help="Let outputs differ, as long as the citations and the proof hold.")
    ] = False,
    allow_setup: Annotated[
        bool, Option("--allow-setup", help="Run the run's own set-up and image, with network.", rich_help_panel=SANDBOX)
    ] = False,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    platform: options.Platform = None,
    command_timeout: Annotated[
        float | None, Option(metavar="S", help="The run's own by default.", rich_help_panel=SANDBOX)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Check a run's citations, patch and proof again, in a fresh sandbox and with no model.

    Exits 0 when they all hold, 1 when something does not, 2 on bad input, and 3 when the sandbox fails.
    """
    with reported_errors(as_json=as_json):
        config = load_config(config_file, options.run_overrides(locals()))
        reviewer = verifying.Reviewer(
            config=config,
            repo=repo,
            issue=None if issue is None else issue_source(issue),
            attach=attach or (),
            allow_setup=allow_setup,
            cited_only=cited_only,
        )
        try:
            with LiveView(messages, config.model.secrets) as view:
                result = run_interruptibly(verifying.verify(find_run(run), reviewer, view))
        except Interrupted as interruption:
            print_failure("Interrupted. Nothing is verified.", as_json=as_json)
            raise typer.Exit(interruption.exit_code) from None
    if as_json:
        print(redacted_json(result.model_dump(), config.model.secrets))
    else:
        VerificationView(Console(highlight=False), config.model.secrets).show(result)
    raise typer.Exit(result.exit_code)
