"""`ctxagent judge score` and `ctxagent judge build`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.padding import Padding
from rich.text import Text
from typer import Argument, Option

from ctxagent.agent.run_folder import claimed
from ctxagent.cli import options
from ctxagent.cli.judge_options import Mode, Out, judge_config, print_counts, shown_progress
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.running import run_interruptibly
from ctxagent.common.text import printable, shortened
from ctxagent.evals.rewardbench.build import RewardBenchBuilder
from ctxagent.evals.rewardbench.lengths import USUAL, read_lengths
from ctxagent.evals.rewardbench.runs import Judged, score_runs
from ctxagent.store.judgement import CACHE_NAME, ReadingCache
from ctxagent.store.pair import Split
from ctxagent.training.pairs.tokens import token_counter

SOURCES = "Sources"


def score(
    runs: Annotated[list[str], Argument(metavar="RUNS...", help="Runs, batches, or other agents' trajectories.")],
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: Mode = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the judge's answers here, to resume.", rich_help_panel=OUTPUT)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Have the judge read whole runs and score them. Runs on one issue are listed together, best first.

    Exits 0 whatever the scores, 2 on bad input, and 3 if the judge is down.
    """
    arguments, folder = dict(locals()), out and out.expanduser()
    with shown_progress(as_json=as_json) as view, claimed(folder) if folder else contextlib.nullcontext():
        cache = ReadingCache(folder / CACHE_NAME) if folder else None
        issues = run_interruptibly(score_runs(runs, judge_config(arguments), view.event, view.answered, cache))
    if as_json:
        rows = [
            {"task": own[0].log.task, "runs": [run.log.place for run in own], "best": each.best, **each.model_dump()}
            for own, each in issues
        ]
        print(json.dumps({"issues": rows}))
    else:
        for issue in issues:
            _show(Console(highlight=False), issue)


def _show(console: Console, issue: Judged) -> None:
    runs, judgement = issue
    title = runs[0].log.task or shortened(" ".join(runs[0].log.issue.split()), 80)
    console.print(Text(printable(title), "bold"), soft_wrap=True)
    for index in dict.fromkeys([*judgement.order, *range(len(runs))]):
        value = "none" if (mark := judgement.scores[index]) is None else f"{mark:.3g}"
        console.print(Text.assemble((f"{value:>6}  ", "green"), printable(runs[index].log.place)), soft_wrap=True)
        if explanation := judgement.explanations[index]:
            console.print(Padding(Text(printable(explanation), "dim"), (0, 0, 0, 8), expand=False))
    console.print(Text(printable(judgement.problem), "yellow"), soft_wrap=True)


def build(
    out: Out,
    runs: Annotated[
        list[str] | None, Option(metavar="PATH", help="Graded runs. Repeatable.", rich_help_panel=SOURCES)
    ] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="FILE", help="Their tasks, for the splits.", rich_help_panel=SOURCES)
    ] = None,
    documents: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Rows with questions, or text files. Repeatable.", rich_help_panel=SOURCES),
    ] = None,
    rewrite: Annotated[
        bool, Option("--rewrite", help="Use what resolved runs read as documents too.", rich_help_panel=SOURCES)
    ] = False,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    weaker: Annotated[
        list[str] | None, Option(metavar="NAME[@URL]", help="Also answers. Repeatable.", rich_help_panel=MODEL)
    ] = None,
    lengths: Annotated[str, Option(metavar="LIST", help="Buckets, `short` or `whole`.")] = USUAL,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="Count with this model's, not by estimate.")] = None,
    split: Annotated[Split | None, Option(help="Only this split.")] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Pairs of runs, and documents, at each length.")] = 300,
    seed: int = 0,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make items in Long-RewardBench's format, to score or train a judge. Only documents need a model, to answer."""
    arguments, folder = dict(locals()), out.expanduser()
    with shown_progress(as_json=as_json) as view:
        sources = (runs or [], documents or [], tasks or [], weaker or [], rewrite)
        shape = (read_lengths(lengths), split, limit, seed, token_counter(tokenizer))
        builder = RewardBenchBuilder(*sources, *shape, folder, judge_config(arguments), view.event, view.answered)
        counts = run_interruptibly(builder.run())
    headline = f"Wrote {sum(counts['by_task'].values())} items into {folder}"
    print_counts(headline, counts | {"left_out": +builder.left_out}, folder, as_json=as_json)
