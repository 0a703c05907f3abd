"""`ctxagent pairs neighbours` and `probe-set`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli import pairs_view as view
from ctxagent.cli.pairs_view import Out
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.common.errors import InputError
from ctxagent.store.pair import Split
from ctxagent.training.pairs.neighbours.make import (
    KINDS,
    Kind,
    NeighbourSettings,
    SavedNeighbours,
    known_splits,
    save_neighbours,
    save_probe_set,
)
from ctxagent.training.pairs.runs.mine import Progress

_RUNS_HELP = "Trajectory files, folders or a Hub data set, as for `pairs mine`. Repeatable."
_REPOS_HELP = "Folders or git URLs. Their code is read, and never run."

Tasks = Annotated[str | None, Option(metavar="FILE|DATASET", help="The runs' tasks, for their splits.")]
MaxTokens = Annotated[int, Option(min=100, max=10**7, metavar="N", help="For the whole question.")]
Tokenizer = Annotated[str | None, Option(metavar="NAME", help="A model to count tokens with. Else estimated.")]
Seed = Annotated[int, Option(metavar="N", help="The same sources and seed give the same pairs.")]
OnlySplit = Annotated[Split | None, Option(help="Only pairs of this split.")]


def neighbours(
    out: Out,
    repos: Annotated[list[str] | None, Argument(metavar="[REPO]...", help=_REPOS_HELP)] = None,
    runs: Annotated[list[str] | None, Option(metavar="PATH", help=_RUNS_HELP)] = None,
    kind: Annotated[
        list[str] | None, Option(metavar="|".join(KINDS), help="Only this kind. Repeatable.", show_default=False)
    ] = None,
    count: Annotated[
        int, Option(min=2, max=10**8, metavar="N", help="Pairs, shared among the kinds.")
    ] = NeighbourSettings.count,
    max_tokens: MaxTokens = NeighbourSettings.max_tokens,
    pad: Annotated[bool, Option("--pad", help="Spread lengths from 1k to --max-tokens, with other code.")] = False,
    tokenizer: Tokenizer = None,
    seed: Seed = 0,
    split: OnlySplit = None,
    tasks: Tasks = None,
    splits_from: Annotated[
        list[str] | None, Option(metavar="FILE", help="Pairs mined from the same runs, whose splits are kept.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make pairs whose contexts differ in one decisive line, from real repositories and runs.

    Exits 0 with pairs, 1 when there are none, and 2 on bad input.
    """

    def make(progress: Progress) -> SavedNeighbours:
        kinds, splits = _kinds(kind or []), known_splits(tasks, splits_from or [])
        recipe = NeighbourSettings(
            repos or (), runs or (), kinds, count, max_tokens, pad, tokenizer, seed, split, splits
        )
        return save_neighbours(recipe, out, progress)

    _run(make, out, as_json)


def probe_set(
    out: Out,
    repos: Annotated[list[str], Argument(metavar="REPO...", help=_REPOS_HELP)],
    runs: Annotated[list[str], Option(metavar="PATH", help=_RUNS_HELP)],
    count: Annotated[int, Option(min=2, max=10**4, metavar="N", help="Of either sort of pair.")] = 200,
    max_tokens: MaxTokens = 128_000,
    tokenizer: Tokenizer = None,
    seed: Seed = 0,
    split: OnlySplit = None,
    tasks: Tasks = None,
    as_json: options.Json = False,
) -> None:
    """Build a set for `eval probe`: 200 trajectory pairs, and 200 near neighbours of 1k to 128k tokens.

    Exits 0 with pairs, 1 when there are none, and 2 on bad input.
    """

    def make(progress: Progress) -> SavedNeighbours:
        recipe = NeighbourSettings(
            repos, runs, KINDS, count, max_tokens, True, tokenizer, seed, split, known_splits(tasks, [])
        )
        return save_probe_set(recipe, tasks, out, progress)

    _run(make, out, as_json)


def _kinds(names: list[str]) -> list[Kind]:
    if unknown := sorted(set(names) - set(KINDS)):
        raise InputError(f"There is no kind `{unknown[0]}`. Choose among {', '.join(KINDS)}.")
    return [kind for kind in KINDS if kind in names or not names]


def _run(make: Callable[[Progress], SavedNeighbours], out: Path, as_json: bool) -> None:
    with (
        reported_errors(as_json=as_json),
        stopped_by_signals(f"{out} is as it was.", as_json=as_json),
        stray_output_to_stderr(),
        view.shown_progress() as progress,
    ):
        made = make(progress)
    view.show_problems(made.skipped, [])
    if as_json:
        result = {"status": "made" if made.pairs else "no_pairs", "out": str(out), **vars(made)}
        print(json.dumps(result | {"skipped": [each._asdict() for each in made.skipped]}))
    else:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in made.kinds.most_common())
        wrote = f"Wrote {made.pairs:,} pairs to {out}: {kinds}. {view.describe_splits(made.splits, made.evaluation)}"
        view.say("\n".join(filter(None, [wrote if made.pairs else "", made.explanation])), Console(highlight=False))
    raise typer.Exit(0 if made.pairs else 1)
