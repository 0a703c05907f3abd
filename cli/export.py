"""The `export` command."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli import pairs_view as view
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.evals.importing.export import Export
from ctxagent.viewer.wording import counted


def export(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Trajectory files, folders, or OWNER/NAME:SPLIT on the Hub.")
    ],
    out: Annotated[Path, Option(metavar="DIR|FILE", help="A folder for ATIF, and a JSON Lines file for SFT.")],
    form: Annotated[
        Literal["atif", "sft"] | None, Option("--format", help="By default `sft` if --out ends in .jsonl, else `atif`.")
    ] = None,
    resolved: Annotated[bool, Option("--resolved", help="Only runs that resolved their task.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write runs as ATIF, or as chat rows for supervised fine-tuning. Secrets are redacted.

    Exits 0 if a run was written, 1 if there was none, and 2 on bad input.
    """
    stopping = stopped_by_signals("No file is half written.", as_json=as_json)
    with reported_errors(as_json=as_json), stopping, stray_output_to_stderr(), view.shown_progress() as progress:
        job = Export(paths, resolved, lambda done: progress("Exporting", done, None))
        (job.to_chat_rows if form == "sft" or (not form and out.suffix == ".jsonl") else job.to_atif)(out)
    view.show_problems(job.skipped, job.warnings)
    if as_json:
        problems = {name: [each._asdict() for each in getattr(job, name)] for name in ("skipped", "warnings")}
        print(json.dumps({"out": str(out), **job.counts, **problems}))
    else:
        notes = {
            "duplicates": "Left out as repeats",
            "not_resolved": "Left out as not known to be resolved",
            "evaluation": "Marked `evaluation`, and not to be trained on",
        }
        written = job.counts["runs"]
        lines = [f"Wrote {counted(written, 'run')} to {out}." if written else "There is no run to write."]
        lines += [f"{note}: {job.counts[name]:,}." for name, note in notes.items() if job.counts[name]]
        view.say("\n".join(lines), Console(highlight=False))
    raise typer.Exit(0 if job.counts["runs"] else 1)
