"""The commands that look after this machine: `doctor`, `serve` and `clean`."""

import contextlib
import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctxagent.agent.doctor import run_checks
from ctxagent.cli import options
from ctxagent.cli.options import option
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import Interrupted, reported_errors, run_interruptibly
from ctxagent.common.text import printable
from ctxagent.models.serving import managed
from ctxagent.sandbox import backends as cleanup
from ctxagent.store import load_config

_PASSED, _WARNING, _FAILED = Text("✓", "green"), Text("!", "yellow"), Text("✗", "red")


def doctor(
    repo: Annotated[
        str | None, typer.Argument(metavar="[REPO]", help="A folder or a git URL whose environment to build and check.")
    ] = None,
    base_url: options.BaseUrl = None,
    model: options.Model = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Check the sandbox, the endpoint, the GPU and a repository's environment. Exits 3 if `solve` would not work."""
    with reported_errors(as_json=as_json):
        config = options.read_config(
            config_file,
            settings,
            model={"base_url": base_url, "name": model},
            sandbox={"kind": sandbox},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret or None},
        )
    try:
        with reported_errors(as_json=as_json), ProgressDisplay(status="Checking") as progress:
            checks = run_interruptibly(run_checks(config, repo, progress))
    except Interrupted as interruption:
        raise typer.Exit(interruption.exit_code) from None
    healthy = all(check.ok for check in checks)
    if as_json:
        print(json.dumps({"ok": healthy, "checks": [dataclasses.asdict(check) for check in checks]}))
    else:
        table = Table.grid(padding=(0, 1))
        for check in checks:
            mark = _WARNING if check.is_warning else _PASSED if check.ok else _FAILED
            table.add_row(mark, Text(check.name, "bold"), Text(printable(check.detail), overflow="fold"))
        Console().print(table)
    raise typer.Exit(0 if healthy else 3)


def serve(
    model: options.Model = None,
    port: Annotated[int | None, option("N", "The port to listen on. By default a free one.")] = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Keep vLLM running, so that `solve` need not start it each time."""
    with reported_errors(), contextlib.suppress(Interrupted):
        config = options.read_config(config_file, settings, model={"name": model}, serve={"port": port})
        with ProgressDisplay() as progress:
            run_interruptibly(managed.serve(config, progress))


def clean(as_json: options.Json = False, config_file: options.ConfigFile = None) -> None:
    """Free cached environments and snapshots, and what crashed runs left. Patches and trajectories stay."""
    with reported_errors(as_json=as_json), ProgressDisplay(status="Cleaning"):
        freed = cleanup.clean(load_config(config_file).sandbox)
    if as_json:
        print(json.dumps(dataclasses.asdict(freed)))
    else:
        print(f"Freed {freed.bytes / 1e6:,.0f} MB on disk, {freed.containers} containers and {freed.images} images.")
