"""`ctxagent judge`. A command imports its own machinery when it runs."""

import contextlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from rich.padding import Padding
from rich.text import Text
from typer import Argument

from ctxagent.agent.judge.connect import with_judge
from ctxagent.agent.run_folder import claimed
from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT, flag, option
from ctxagent.cli.output import Printer
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import Interrupted, fail, reported_errors, run_interruptibly, stray_output_to_stderr
from ctxagent.common.text import printable, shortened
from ctxagent.evals.rewardbench.lengths import USUAL, read_lengths
from ctxagent.evals.rewardbench.runs import Judged, by_issue, read_transcribed_runs, score_runs
from ctxagent.store import ModelError
from ctxagent.store.judgement import CACHE_NAME, ReadingCache
from ctxagent.store.pair import Split
from ctxagent.store.training import write_chosen
from ctxagent.training.judge.recipe import JudgeMethod, load_judge_recipe
from ctxagent.training.presets import JUDGE_PRESETS, preset_names

SOURCES = "Sources"

Items = Annotated[list[str], Argument(metavar="ITEMS...", help="Items from `judge build`. Their train split is used.")]
Out = Annotated[Path, option("DIR", "The folder for the results. Give it again to resume.", OUTPUT)]
AllowEvaluation = Annotated[bool, flag("--allow-evaluation", "Learn from an evaluation set's data too.")]


def score(
    runs: Annotated[list[str], Argument(metavar="RUNS...", help="Runs, batches, or other agents' trajectories.")],
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: options.Mode = None,
    out: Annotated[Path | None, option("DIR", "Keep the judge's answers here, to resume.", OUTPUT)] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Have the judge read whole runs and score them. Runs on one issue are listed together, best first.

    Exits 0 whatever the scores, 2 on bad input, and 3 if the judge is down.
    """
    folder = out and out.expanduser()
    lock = claimed(folder) if folder else contextlib.nullcontext()
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress, lock:
        config = options.read_judge_config(config_file, settings, base_url, name=model, api=api, mode=mode)
        cache = ReadingCache(folder / CACHE_NAME) if folder else None
        issues = run_interruptibly(score_runs(runs, config, progress, progress.count, cache))
    if as_json:
        rows = [
            {"task": own[0].log.task, "runs": [run.log.place for run in own], "best": each.best, **each.model_dump()}
            for own, each in issues
        ]
        print(json.dumps({"issues": rows}))
    else:
        for issue in issues:
            _show_scores(Printer(), issue)


def _show_scores(out: Printer, issue: Judged) -> None:
    runs, judgement = issue
    out.line((runs[0].log.task or shortened(" ".join(runs[0].log.issue.split()), 80), "bold"))
    for index in dict.fromkeys([*judgement.order, *range(len(runs))]):
        value = "none" if (mark := judgement.scores[index]) is None else f"{mark:.3g}"
        out.line((f"{value:>6}  ", "green"), runs[index].log.place)
        if explanation := judgement.explanations[index]:
            out.console.print(Padding(Text(printable(explanation), "dim"), (0, 0, 0, 8), expand=False))
    out.line((judgement.problem, "yellow"))


def build(
    out: Out,
    runs: Annotated[list[str] | None, option("PATH", "Graded runs to make items from. Repeatable.", SOURCES)] = None,
    tasks: Annotated[
        list[str] | None, option("FILE", "The tasks of those runs, which give their splits.", SOURCES)
    ] = None,
    documents: Annotated[
        list[str] | None, option("PATH", "Rows with questions, or text files. Repeatable.", SOURCES)
    ] = None,
    rewrite: Annotated[bool, flag("--rewrite", "Use what resolved runs read as documents too.", SOURCES)] = False,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    weaker: Annotated[
        list[str] | None, option("NAME[@URL]", "A weaker model that also answers. Repeatable.", MODEL)
    ] = None,
    lengths: Annotated[str, option("LIST", "The items' lengths: a list such as 4k,8k, or `short` or `whole`.")] = USUAL,
    tokenizer: Annotated[
        str | None, option("NAME", "Count tokens with this model's tokenizer. By default they are estimated.")
    ] = None,
    split: Annotated[Split | None, option(None, "Make only items of this split.")] = None,
    limit: Annotated[int, option("N", "At each length, use at most N pairs of runs and N documents.", min=1)] = 300,
    seed: Annotated[int, option("N", "The random seed.")] = 0,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make items in Long-RewardBench's format, to score or train a judge. Only documents need a model, to answer."""
    from ctxagent.evals.rewardbench.build import RewardBenchBuilder
    from ctxagent.training.pairs.tokens import token_counter

    folder = out.expanduser()
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress:
        config = options.read_judge_config(config_file, settings, base_url, name=model, api=api)
        sources = (runs or [], documents or [], tasks or [], weaker or [], rewrite)
        shape = (read_lengths(lengths), split, limit, seed, token_counter(tokenizer))
        builder = RewardBenchBuilder(*sources, *shape, folder, config, progress, progress.count)
        counts = run_interruptibly(builder.run())
    headline = f"Wrote {sum(counts['by_task'].values())} items into {folder}"
    _report(headline, counts | {"left_out": +builder.left_out}, folder, as_json)


def teach(
    items: Items,
    out: Out,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    rules: Annotated[bool, flag("--rules", "Ask no teacher: quote a clue, and give the known grade.", MODEL)] = False,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make examples for stage 1: a teacher judges each answer from its critical passages and the gold answer."""
    from ctxagent.training.judge.synthesis import Synthesis

    folder = out.expanduser()
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress:
        synthesis = Synthesis(items, folder, allow_evaluation, progress, progress.count)
        teacher = None if rules else options.read_judge_config(config_file, settings, base_url, name=model, api=api)
        lengths = run_interruptibly(synthesis.teach(teacher))
    headline = f"Wrote {lengths.total()} {'rule-written' if rules else 'model-labelled'} examples into {folder}"
    _report(headline, {"by_length": lengths, "left_out": +synthesis.left_out}, folder, as_json)


def vote(
    items: Items,
    out: Out,
    voter: Annotated[list[str], option("NAME[@URL]", "A judge that votes. Repeatable.", MODEL)],
    base_url: options.BaseUrl = None,
    samples: Annotated[int, option("N", "The number of votes from each judge.", MODEL, min=1, max=64)] = 1,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make examples for stage 2: several judges score each answer, and the majority's explanation wins."""
    from ctxagent.training.judge.synthesis import Synthesis

    folder = out.expanduser()
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress:
        config = options.read_judge_config(config_file, settings, base_url)
        voters = [with_judge(config, spec) for spec in dict.fromkeys(voter)]
        synthesis = Synthesis(items, folder, allow_evaluation, progress, progress.count)
        lengths = run_interruptibly(synthesis.vote(voters, samples))
    headline = f"Wrote {lengths.total()} model-labelled examples into {folder}"
    _report(headline, {"by_length": lengths, "left_out": +synthesis.left_out}, folder, as_json)


def train(
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...", help="The output of `teach` for sft, of `vote` for logo, or of `build` for scalar."
        ),
    ],
    out: Out,
    preset: Annotated[str | None, option("NAME", f"One of {', '.join(preset_names(JUDGE_PRESETS))}.")] = None,
    method: Annotated[JudgeMethod | None, option(None, "`sft`, the default, is stage 1, and `logo` stage 2.")] = None,
    model: Annotated[str | None, option("NAME", "A Hugging Face name or a folder to start from.", MODEL)] = None,
    short: Annotated[list[str] | None, option("FILE|DATASET", "Short preference pairs to mix in. Repeatable.")] = None,
    steps: Annotated[int | None, option("N", "Train for N optimiser steps, in place of one epoch.")] = None,
    seed: Annotated[int | None, option("N", "The random seed. By default 0.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Only check the data, the model and the hardware.")] = False,
    allow_evaluation: AllowEvaluation = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fine-tune a judge. The --out folder becomes the model.

    Exits 0 when it is written, 2 on bad input, and 3 when training fails.
    """
    from ctxagent.cli.train import StepReporter, draw_curves
    from ctxagent.training.folder import TrainingFolder
    from ctxagent.training.judge.train import train_judge

    folder = TrainingFolder(out.expanduser().resolve())
    with reported_errors(as_json=as_json):
        overrides = options.overrides(
            settings,
            train={"method": method, "steps": steps, "seed": seed},
            model={"name": model},
            data={"sources": data, "short": short, "allow_evaluation": allow_evaluation or None},
        )
        recipe = load_judge_recipe(preset, config_file, overrides)
        try:
            with ProgressDisplay() as progress:
                on_step = StepReporter(progress, folder.root)
                found = run_interruptibly(train_judge(recipe, folder, progress, on_step, dry_run=dry_run))
        except Interrupted as interruption:
            fail(f"Interrupted. {folder.resume_hint()}", interruption.exit_code, as_json=as_json)
        if not dry_run:
            draw_curves(folder.root)
    headline = "The checks passed." if dry_run else f"Trained. Use it with: --set judge.name={folder.root}"
    counts = {"counts": found.counts, "by_labels": found.labels, "left_out": found.left_out}
    _report(headline, counts, folder.root, as_json)


def distil(
    runs: Annotated[list[str], Argument(metavar="RUNS...", help="Runs or batches, best with several for each issue.")],
    out: Out,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: options.Mode = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Have the judge choose each issue's best run, for `ctxagent train --method sft --runs DIR`. It reads no grade."""
    from ctxagent.training.judge.distil import Distillation

    folder = out.expanduser()
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress, claimed(folder):
        config = options.read_judge_config(config_file, settings, base_url, name=model, api=api, mode=mode)
        groups = [[run.folder for run in group] for group in by_issue(read_transcribed_runs(runs, progress))]
        distillation = Distillation(config, progress)
        chosen = run_interruptibly(distillation.choose(groups, ReadingCache(folder / CACHE_NAME)))
        if distillation.failure and not chosen:
            raise ModelError(distillation.failure)
        if chosen:
            write_chosen(folder, chosen)
    command = f"ctxagent train --preset gpu --method sft --runs {shlex.quote(str(folder))}"
    headline = f"Train on the chosen runs with: {command}" if chosen else "No run was chosen, so nothing was written."
    passed_over = {f"issues {reason}": count for reason, count in distillation.passed_over.items()}
    counts = {"counts": {"issues": len(groups), "chosen": len(chosen)}, "left_out": passed_over}
    _report(headline, counts, folder, as_json)


def _report(headline: str, counts: Mapping[str, Mapping[str, int]], out: Path, as_json: bool) -> None:
    """Print a line for each key of `counts`, except that `left_out` has one for each reason."""
    if as_json:
        print(json.dumps({**counts, "out": str(out)}))
        return
    lines = [headline]
    for name, group in counts.items():
        title = name.replace("_", " ").capitalize()
        if name == "counts" or name.startswith("by_"):
            lines.append(f"{title}: {', '.join(f'{count} {key}' for key, count in group.items())}")
        else:
            lines += [f"{title}, {reason}: {count}" for reason, count in group.items()]
    print(printable("\n".join(lines)))
