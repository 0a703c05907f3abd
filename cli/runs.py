"""The commands that put finished runs to use: `apply`, `feedback` and `export`."""

import json
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from ctxagent.agent.delivery.apply import apply_run
from ctxagent.agent.delivery.sharing import find_run, give_feedback
from ctxagent.cli import options
from ctxagent.cli.options import flag, option
from ctxagent.cli.output import print_problems
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.text import counted, printable
from ctxagent.store.secrets import redactor_for
from ctxagent.store.shared import FeedbackVerdict

_EXPORT_NOTES = {
    "duplicates": "Left out as repeats",
    "not_resolved": "Left out as not known to be resolved",
    "evaluation": "Marked `evaluation`, and not to be trained on",
}


def apply(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder, or `last`.")],
    repo: Annotated[
        str | None, option("DIR", "The checkout. By default the run's own, or this folder if the run had a URL.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's patch into your checkout, as `solve --apply` does.

    It is merged with what you have changed since. If that cannot be done, nothing is written, and the exit code is 2.
    """
    stopping = stopped_by_signals("The checkout holds the whole patch or none of it.", as_json=as_json)
    with reported_errors(as_json=as_json), stopping:
        folder = find_run(run)
        checkout = apply_run(folder, repo, ProgressDisplay())
    if as_json:
        print(json.dumps({"status": "applied", "run": str(folder), "repo": str(checkout)}))
    else:
        print(printable(f"The patch is in {checkout}."))


def feedback(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder, or `last`.")],
    verdict: Annotated[FeedbackVerdict, Argument(help="Whether its patch was right.")],
    note: Annotated[str, option("TEXT", "A note that is kept with the verdict, and never trained on.")] = "",
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Label a run for `nightly`. An accepted run is imitated, and a rejected one is not trained on."""
    with reported_errors(as_json=as_json):
        config = options.read_config(config_file, settings)
        folder = give_feedback(run, verdict, note, config.share, redactor_for(config))
    if as_json:
        print(json.dumps({"run": str(folder), "verdict": verdict, "shared": bool(config.share.place)}))
    else:
        sent = ", and sent it" if config.share.place else ""
        print(printable(f"{verdict.capitalize()}ed {folder}{sent}."))


def export(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Trajectory files, folders, or OWNER/NAME:SPLIT on the Hub.")
    ],
    out: Annotated[Path, option("DIR|FILE", "Where to write: a JSON Lines file for SFT, and else a folder.")],
    form: Annotated[
        Literal["atif", "sft", "leaderboard"] | None,
        Option("--format", help="The format. By default `sft` if --out ends in .jsonl, else `atif`."),
    ] = None,
    resolved: Annotated[bool, flag("--resolved", "Take only runs that resolved their task.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write runs as ATIF, as chat rows for fine-tuning, or for the SWE-bench leaderboard. Secrets are redacted.

    Exits 0 if a run was written, 1 if there was none, and 2 on bad input.
    """
    if form == "leaderboard":
        _export_submission(paths, out, resolved=resolved, as_json=as_json)
    from ctxagent.evals.importing.export import Export  # Late, so that `apply` and `feedback` do not load it.

    stopping = stopped_by_signals("No file is half written.", as_json=as_json)
    with reported_errors(as_json=as_json), stopping, stray_output_to_stderr(), ProgressDisplay() as progress:
        job = Export(paths, resolved, lambda done: progress.count("Exporting", done))
        if form == "sft" or (not form and out.suffix == ".jsonl"):
            job.to_chat_rows(out)
        else:
            job.to_atif(out)
    print_problems(job.skipped, job.warnings)
    written = job.counts["runs"]
    if as_json:
        skipped, warnings = ([each._asdict() for each in problems] for problems in (job.skipped, job.warnings))
        print(json.dumps({"out": str(out), **job.counts, "skipped": skipped, "warnings": warnings}))
    else:
        lines = [f"Wrote {counted(written, 'run')} to {out}." if written else "There is no run to write."]
        lines += [f"{note}: {job.counts[name]:,}." for name, note in _EXPORT_NOTES.items() if job.counts[name]]
        print(printable("\n".join(lines)))
    raise typer.Exit(0 if written else 1)


def _export_submission(paths: list[str], out: Path, *, resolved: bool, as_json: bool) -> NoReturn:
    from ctxagent.evals.batch.folder import BatchFolder
    from ctxagent.evals.batch.leaderboard import write_submission

    stopping = stopped_by_signals(f"Remove {out}, and export again.", as_json=as_json)
    with reported_errors(as_json=as_json), stopping, explained_os_errors(), ProgressDisplay() as progress:
        if len(paths) > 1 or resolved:
            raise InputError("A submission is one whole batch. Give only its folder, without --resolved.")
        batch = BatchFolder(Path(paths[0]).expanduser())
        written = write_submission(batch, out, lambda done: progress.count("Exporting", done))
    print_problems([], written.warnings)
    if as_json:
        print(json.dumps({"out": str(out), **written._asdict(), "warnings": [w._asdict() for w in written.warnings]}))
    elif written.runs:
        score = f"{written.resolved} of {counted(written.tasks, 'task')} resolved"
        print(printable(f"Wrote {out}, with {score}. Fill in metadata.yaml and README.md before you submit it."))
    else:
        print("There is no run to write.")
    raise typer.Exit(0 if written.runs else 1)
