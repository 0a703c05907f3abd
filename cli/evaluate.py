"""`ctxagent eval`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli.batch_view import BatchView, show_comparison, show_summary
from ctxagent.cli.options import LIMITS, OUTPUT
from ctxagent.cli.running import (
    messages,
    reported_errors,
    run_interruptibly,
    stray_output_to_stderr,
)
from ctxagent.evals.batch import summary as summaries
from ctxagent.evals.batch.attempt import Harness, Job
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.predictions import read_predictions
from ctxagent.evals.batch.run import Batch
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.store import load_config

BATCH = "Batch"


def swebench(
    out: Annotated[Path, Option(metavar="DIR", help="Run the same command to resume.", rich_help_panel=OUTPUT)],
    tasks: options.Tasks = "verified",
    instance: options.Instances = None,
    filters: options.Filters = None,
    split: options.Split = None,
    limit: options.Limit = None,
    predictions: Annotated[
        str | None, Option(metavar="gold|FILE", help="Grade these patches, and solve nothing.", rich_help_panel=BATCH)
    ] = None,
    harness: Annotated[
        Literal["ctxagent", "mini"], Option(help="`mini` runs mini-swe-agent instead.", rich_help_panel=BATCH)
    ] = "ctxagent",
    attempts: Annotated[int, Option("--attempts", "-k", min=1, help="For each task.", rich_help_panel=BATCH)] = 1,
    workers: Annotated[int, Option(min=1, max=4096, help="Attempts at once.", rich_help_panel=BATCH)] = 8,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.", rich_help_panel=BATCH)
    ] = None,
    test_timeout: Annotated[
        float, Option(min=1, max=1e6, metavar="S", help="For one run of a task's tests.", rich_help_panel=LIMITS)
    ] = 1800,
    grading_network: Annotated[
        bool, Option(help="Grade in official images with the network, as their harness does.", rich_help_panel=BATCH)
    ] = True,
    base_url: options.BaseUrl = None,
    model: options.Model = None,
    api: options.Api = None,
    judge: options.Judge = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    platform: options.Platform = None,
    evidence: options.Evidence = None,
    tries: options.Tries = None,
    best_of: options.BestOf = None,
    max_steps: options.MaxSteps = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    max_time: options.MaxTime = None,
    command_timeout: options.CommandTimeout = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Solve and grade tasks: SWE-bench Verified by default. Limits apply to each attempt.

    Exits 0 whatever the score, 2 on bad input or an unknown --instance, and 3 if a task failed for infrastructure.
    """
    with reported_errors(as_json=as_json):
        config = load_config(config_file, options.run_overrides(locals()))
        given = read_predictions(predictions) if predictions and predictions != "gold" else None
        source: Harness = "predictions" if given else "gold" if predictions else harness
        task_set = TaskSet(tasks, Selection(instance or (), filters or (), split, limit))
        with stray_output_to_stderr(), BatchView(messages) as view:
            job = Job(config, source, test_timeout, grading_network, out)
            batch = Batch(job, task_set, attempts, workers, given, ray, view.event, view.start, view.outcome)
            summary = run_interruptibly(batch.run())
    if as_json:
        print(json.dumps(summary))
    else:
        show_summary(Console(highlight=False), summary)
    statuses = {(outcome.status, outcome.instance_id in (instance or ())) for outcome in view.outcomes}
    failed = any(status in ("infrastructure", "image_missing") for status, _ in statuses)
    raise typer.Exit(3 if failed else 2 if ("unknown_instance", True) in statuses else 0)


def compare(
    a: Annotated[Path, Argument(metavar="A", help="The --out folder of one batch.")],
    b: Annotated[Path, Argument(metavar="B", help="That of another.")],
    as_json: options.Json = False,
) -> None:
    """Test whether B resolves more or fewer tasks than A, on the tasks that both graded."""
    with reported_errors(as_json=as_json):
        comparison = summaries.compare(BatchFolder(a).outcomes(), BatchFolder(b).outcomes())
    if as_json:
        print(json.dumps(comparison))
    else:
        show_comparison(Console(highlight=False), comparison)
