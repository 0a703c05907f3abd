"""`ctxagent eval probe`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from ctxagent.agent import Notice
from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.probe_view import ProbeView, show_report
from ctxagent.cli.running import (
    Interrupted,
    messages,
    print_failure,
    reported_errors,
    run_interruptibly,
    stray_output_to_stderr,
)
from ctxagent.common.extras import optional
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.text import printable
from ctxagent.evals.probe.items import read_items
from ctxagent.evals.probe.probed_models import Wanted, read_probed_models
from ctxagent.evals.probe.run import Probe
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.pair import Split
from ctxagent.store.probe import ProbeReport


def probe(
    pairs: Annotated[
        list[str], Argument(metavar="PAIRS...", help="Files of pairs or of the paper's rows, or a Hub data set.")
    ],
    model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[@URL]",
            help="A Hugging Face name, a folder or an adapter; or a server's model. Repeatable.",
            rich_help_panel=MODEL,
        ),
    ] = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    method: Annotated[
        Wanted, Option(help="`auto` reads letter logits wherever they are given.", rich_help_panel=MODEL)
    ] = "auto",
    workers: Annotated[int, Option(min=1, max=1024, help="Requests at once.", rich_help_panel=MODEL)] = 8,
    split: Annotated[Split | None, Option(help="Only the pairs of this split.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N pairs.")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="For the answers, report and plot. Give it again to resume.", rich_help_panel=OUTPUT
        ),
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Compare models on picking which of two contexts supports an answer. Each pair is asked in both orders.

    Exits 0 whatever the score, 2 on bad input, and 3 if a model fails.
    """

    def configure(own: dict[str, Any]) -> ModelConfig:
        shared = options.overrides(settings, model={"base_url": base_url, "api": api})
        return load_config(config_file, merge_settings(shared, {"model": own})).model

    with reported_errors(as_json=as_json):
        contenders = read_probed_models(model or [], configure, method)
        folder = out or state_dir("probes") / new_run_folder().name
        try:
            with stray_output_to_stderr(), ProbeView(messages) as view:
                view.event(Notice("Reading the pairs", transient=True))
                items = read_items(pairs, split, limit)
                if not out:
                    view.event(Notice(f"To resume, or to add a model later, pass --out {folder}"))
                report = run_interruptibly(Probe(items, folder, workers, view.event, view.answered).run(contenders))
        except (Interrupted, KeyboardInterrupt) as interruption:
            print_failure(f"Interrupted. To resume, run it again with --out {folder}.", as_json=as_json)
            raise typer.Exit(getattr(interruption, "exit_code", 130)) from None
        plot = _write_plot(report, folder / "probe.png")
    if as_json:
        print(json.dumps(report.model_dump() | {"out": str(folder), "plot": plot and str(plot)}))
    else:
        console = Console(highlight=False)
        show_report(console, report)
        console.print(Text(printable(f"\nThe answers and report{' and plot' * bool(plot)}: {folder}")), soft_wrap=True)


def _write_plot(report: ProbeReport, path: Path) -> Path | None:
    try:
        plots = optional("ctxagent.viewer.plots", "plots")
    except InputError as error:
        messages.print(Text(f"No plot was drawn. {error}", "yellow"), soft_wrap=True)
        path.unlink(missing_ok=True)  # It would show an earlier report.
        return None
    write_atomically(path, plots.plot_probe(report))
    return path
