"""`ctxagent tasks prepare`."""

import contextlib
import dataclasses
import json
from typing import Annotated

import typer

from ctxagent.agent import Notice
from ctxagent.cli import options
from ctxagent.cli.batch_view import BatchView
from ctxagent.cli.running import messages, print_error, reported_errors, run_interruptibly
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.evals.tasks.prepare import prepare_tasks
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.store import load_config


def prepare(
    tasks: options.Tasks = "verified",
    instance: options.Instances = None,
    filters: options.Filters = None,
    split: options.Split = None,
    limit: options.Limit = None,
    disk_gb: Annotated[
        float | None, typer.Option(min=0, metavar="GB", help="Begin no task once this much is used.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Tasks at once.")] = 2,
    sandbox: options.Sandbox = None,
    platform: options.Platform = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Pull or build the tasks' environments ahead of a batch. Run it again to resume."""
    with reported_errors(as_json=as_json), BatchView(messages) as view:
        config = load_config(config_file, options.run_overrides(locals()))
        task_set = TaskSet(tasks, Selection(instance or (), filters or (), split, limit))
        ids, problems = task_set.check()
        for problem in problems:
            view.outcome(problem)
        view.start(len(ids))
        with contextlib.closing(open_backend(config.sandbox)) as backend:
            bench = Workbench(backend, config.environment, lambda text: view.event(Notice(text, transient=True)))
            budget = None if disk_gb is None else disk_gb * 1e9
            prepared = run_interruptibly(
                prepare_tasks(task_set, bench, budget=budget, workers=workers, done=view.advance)
            )
    for name, reason in prepared.failed.items():
        print_error(f"{name}: {reason}")
    if as_json:
        print(json.dumps(dataclasses.asdict(prepared)))
    else:
        skipped = f" {len(prepared.over_budget)} were left out for --disk-gb." if prepared.over_budget else ""
        print(f"{len(prepared.ready)} of {len(ids)} tasks are ready, in {prepared.bytes / 1e9:.1f} GB.{skipped}")
    raise typer.Exit(3 if prepared.failed else 0 if ids else 2)
