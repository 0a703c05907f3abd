"""`ctxagent train`."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.running import Interrupted, messages, print_failure, reported_errors, run_interruptibly
from ctxagent.cli.train_view import TrainView, draw_curves, summary
from ctxagent.common.home import home
from ctxagent.common.text import printable
from ctxagent.training import train as training
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.presets import preset_names
from ctxagent.training.recipe import Method, load_recipe

DATA = "Data"


def train(
    preset: Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(preset_names())}.")] = None,
    method: Annotated[Method | None, Option(help="`contextrl` unless the preset says otherwise.")] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A Hugging Face name or a folder to start from.", rich_help_panel=MODEL)
    ] = None,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="Sample rollouts from this running vLLM.", rich_help_panel=MODEL)
    ] = None,
    tasks: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|DATASET", help="For rollouts: tasks, or visual questions. Repeatable.", rich_help_panel=DATA
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None, Option(metavar="FILE|DATASET", help="For selection. Repeatable.", rich_help_panel=DATA)
    ] = None,
    runs: Annotated[
        list[str] | None, Option(metavar="DIR", help="Graded batches, for `sft`. Repeatable.", rich_help_panel=DATA)
    ] = None,
    allow_evaluation: Annotated[
        bool, Option("--allow-evaluation", help="Train on data from an evaluation set too.", rich_help_panel=DATA)
    ] = False,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="0 by default.")] = None,
    sandbox: options.Sandbox = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run sandboxes on this Ray cluster.", rich_help_panel=options.SANDBOX),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data, the sandbox and the server, and estimate memory.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Becomes the model. Give it again to resume.", rich_help_panel=OUTPUT)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fine-tune the agent's policy: with GRPO and the selection loss, or with one of the baselines.

    Exits 0 when the model is written, 2 on bad input, and 3 when training, the sandbox or the server fails.
    """
    with reported_errors(as_json=as_json):
        flags = options.overrides(
            settings,
            train={"method": method, "steps": steps, "seed": seed},
            model={"name": model, "base_url": base_url},
            data={"tasks": tasks, "pairs": pairs, "runs": runs, "allow_evaluation": allow_evaluation or None},
            rollouts={"ray": ray, "sampler": "server" if base_url else None},
            sandbox={"kind": sandbox},
        )
        recipe = load_recipe(preset, config_file, flags)
        folder = out or home() / "training" / f"{time.strftime('%Y%m%d-%H%M%S')}-{recipe.train.method}"
        try:
            with TrainView(messages, recipe.model.secrets, folder.expanduser()) as view:
                trained = run_interruptibly(training.train(recipe, folder, view, view.step, dry_run=dry_run))
        except Interrupted as interruption:
            print_failure(f"Interrupted. {TrainingFolder(folder.expanduser()).way_back()}", as_json=as_json)
            raise typer.Exit(interruption.exit_code) from None
        if not dry_run:
            draw_curves(trained.out)
    print(json.dumps(dataclasses.asdict(trained), default=str) if as_json else printable(summary(trained)))
