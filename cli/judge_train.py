"""`ctxagent judge teach`, `vote`, `train` and `distil`."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from ctxagent.agent.judge.connect import with_judge
from ctxagent.agent.run_folder import claimed
from ctxagent.cli import options
from ctxagent.cli.judge_options import AllowEvaluation, Mode, Out, judge_config, print_counts, shown_progress
from ctxagent.cli.options import MODEL
from ctxagent.cli.running import Interrupted, messages, print_failure, reported_errors, run_interruptibly
from ctxagent.cli.train_view import TrainView, draw_curves
from ctxagent.evals.rewardbench.runs import by_issue, read_transcribed_runs
from ctxagent.store import ModelError
from ctxagent.store.judgement import CACHE_NAME, ReadingCache
from ctxagent.store.training import write_chosen
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.distil import Distillation
from ctxagent.training.judge.recipe import JudgeMethod, load_judge_recipe
from ctxagent.training.judge.synthesis import Synthesis
from ctxagent.training.judge.train import train_judge
from ctxagent.training.presets import JUDGE_PRESETS, preset_names

Items = Annotated[list[str], Argument(metavar="ITEMS...", help="From `judge build`. The train split is used.")]


def teach(
    items: Items,
    out: Out,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    rules: Annotated[
        bool, Option("--rules", help="No teacher: quote a clue, and give the known grade.", rich_help_panel=MODEL)
    ] = False,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make lessons for stage 1: a teacher judges each answer from its critical passages and the gold answer."""
    arguments, folder = dict(locals()), out.expanduser()
    with shown_progress(as_json=as_json) as view:
        synthesis = Synthesis(items, folder, allow_evaluation, view.event, view.answered)
        lengths = run_interruptibly(synthesis.teach(None if rules else judge_config(arguments)))
    headline = f"Wrote {lengths.total()} {'rule-written' if rules else 'model-labelled'} lessons into {folder}"
    print_counts(headline, {"by_length": lengths, "left_out": +synthesis.left_out}, folder, as_json=as_json)


def vote(
    items: Items,
    out: Out,
    voter: Annotated[list[str], Option(metavar="NAME[@URL]", help="A judge. Repeatable.", rich_help_panel=MODEL)],
    base_url: options.BaseUrl = None,
    samples: Annotated[int, Option(min=1, max=64, help="Votes from each.", rich_help_panel=MODEL)] = 1,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make lessons for stage 2: several judges score each answer, and the majority's explanation wins."""
    arguments, folder = dict(locals()), out.expanduser()
    with shown_progress(as_json=as_json) as view:
        voters = [with_judge(judge_config(arguments), spec) for spec in dict.fromkeys(voter)]
        synthesis = Synthesis(items, folder, allow_evaluation, view.event, view.answered)
        lengths = run_interruptibly(synthesis.vote(voters, samples))
    headline = f"Wrote {lengths.total()} model-labelled lessons into {folder}"
    print_counts(headline, {"by_length": lengths, "left_out": +synthesis.left_out}, folder, as_json=as_json)


def train(
    data: Annotated[
        list[str], Argument(metavar="DATA...", help="From `teach` for sft, `vote` for logo, and `build` for scalar.")
    ],
    out: Out,
    preset: Annotated[
        str | None, Option(metavar="NAME", help=f"One of {', '.join(preset_names(JUDGE_PRESETS))}.")
    ] = None,
    method: Annotated[JudgeMethod | None, Option(help="`sft`, the default, is stage 1, and `logo` stage 2.")] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A Hugging Face name or a folder to start from.", rich_help_panel=MODEL)
    ] = None,
    short: Annotated[
        list[str] | None, Option(metavar="FILE|DATASET", help="Short preference pairs to mix in. Repeatable.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps, in place of one epoch.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="0 by default.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check the data, the model and the hardware.")] = False,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fine-tune a judge. The --out folder becomes the model.

    Exits 0 when it is written, 2 on bad input, and 3 when training fails.
    """
    folder = TrainingFolder(out.expanduser().resolve())
    with reported_errors(as_json=as_json):
        sources = {"sources": data, "short": short, "allow_evaluation": allow_evaluation or None}
        run = {"method": method, "steps": steps, "seed": seed}
        flags = options.overrides(settings, train=run, model={"name": model}, data=sources)
        recipe = load_judge_recipe(preset, config_file, flags)
        try:
            with TrainView(messages, [], folder.root) as view:
                found = run_interruptibly(train_judge(recipe, folder, view, view.step, dry_run=dry_run))
        except Interrupted as interruption:
            print_failure(f"Interrupted. {folder.way_back()}", as_json=as_json)
            raise typer.Exit(interruption.exit_code) from None
        if not dry_run:
            draw_curves(folder.root)
    headline = "The checks passed." if dry_run else f"Trained. Use it with: --set judge.name={folder.root}"
    counts = {"counts": found.counts, "by_labels": found.labels, "left_out": found.left_out}
    print_counts(headline, counts, folder.root, as_json=as_json)


def distil(
    runs: Annotated[list[str], Argument(metavar="RUNS...", help="Runs or batches, best with several for each issue.")],
    out: Out,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: Mode = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Have the judge choose each issue's best run, for `ctxagent train --method sft --runs DIR`. It reads no grade."""
    arguments, folder = dict(locals()), out.expanduser()
    with shown_progress(as_json=as_json) as view, claimed(folder):
        groups = [[run.folder for run in group] for group in by_issue(read_transcribed_runs(runs, view.event))]
        distillation = Distillation(judge_config(arguments), view.event)
        chosen = run_interruptibly(distillation.choose(groups, ReadingCache(folder / CACHE_NAME)))
        if distillation.failure and not chosen:
            raise ModelError(distillation.failure)
        if chosen:
            write_chosen(folder, chosen)
    command = f"ctxagent train --preset gpu --method sft --runs {shlex.quote(str(folder))}"
    headline = f"Train on the chosen runs with: {command}" if chosen else "No run was chosen, so nothing was written."
    passed_over = {f"issues {reason}": count for reason, count in distillation.passed_over.items()}
    counts = {"counts": {"issues": len(groups), "chosen": len(chosen)}, "left_out": passed_over}
    print_counts(headline, counts, folder, as_json=as_json)
