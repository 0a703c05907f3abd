"""`ctxagent pairs mine`, `review` and `audit`."""

import asyncio
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.prompt import Prompt
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli import pairs_view as view
from ctxagent.cli.running import messages, reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig
from ctxagent.training.pairs import review as reviews
from ctxagent.training.pairs.audit import audit_pairs
from ctxagent.training.pairs.cached_chat import open_cached_chat
from ctxagent.training.pairs.runs.matching import MiningSettings
from ctxagent.training.pairs.runs.mine import Miner
from ctxagent.training.pairs.saving import PairSource, SavedPairs, save_pairs

FILTERS, TEXT, VERIFIER = "Filters", "Text", "Verifier"

VerifierUrl = Annotated[
    str | None, Option(metavar="URL", help="An endpoint whose model checks each pair.", rich_help_panel=VERIFIER)
]
VerifierModel = Annotated[str | None, Option(metavar="NAME", help="That model.", rich_help_panel=VERIFIER)]


def mine(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Trajectory files, folders, or OWNER/NAME:SPLIT on the Hub.")
    ],
    out: view.Out,
    tasks: Annotated[
        str | None, Option(metavar="FILE|DATASET", help="The runs' tasks, for their repositories, commits and splits.")
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Only runs on the same commit, as in the paper.", rich_help_panel=FILTERS)
    ] = False,
    resolved: Annotated[
        bool, Option("--resolved", help="Only runs that resolved their task.", rich_help_panel=FILTERS)
    ] = False,
    min_relatedness: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Of words common to both issues.", rich_help_panel=FILTERS)
    ] = MiningSettings.min_relatedness,
    per_run: Annotated[
        int, Option(min=1, max=24, metavar="N", help="The most partners of one run.", rich_help_panel=FILTERS)
    ] = MiningSettings.per_run,
    count: Annotated[
        int, Option(min=2, metavar="N", help="Stop at N pairs, the closest first.", rich_help_panel=FILTERS)
    ] = MiningSettings.count,
    max_tokens: Annotated[
        int, Option(min=100, max=10**8, metavar="N", help="For the whole question.", rich_help_panel=TEXT)
    ] = MiningSettings.max_tokens,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="A model to count tokens with. Else estimated.", rich_help_panel=TEXT)
    ] = None,
    prose: Annotated[
        bool, Option(help="Keep what the model said before its first edit.", rich_help_panel=TEXT)
    ] = MiningSettings.prose,
    base_url: VerifierUrl = None,
    model: VerifierModel = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Mine contrastive pairs from runs that fixed different issues in the same code.

    Exits 0 with pairs, 1 when the filters leave none, 2 on bad input, and 3 when the verifier's server fails.
    """
    wanted = MiningSettings(strict, resolved, min_relatedness, per_run, count, max_tokens, tokenizer, prose, tasks)
    consequence = f"{out} is as it was. A verifier's answers so far are kept."
    with reported_errors(as_json=as_json), stopped_by_signals(consequence, as_json=as_json):
        config = load_config(config_file, options.overrides(settings, model={"base_url": base_url, "name": model}))
        with stray_output_to_stderr(), view.shown_progress() as progress:
            miner = Miner(paths, wanted, progress)
            saved = asyncio.run(save_verified(miner, out, config.model if base_url or model else None))
    view.show_saved(saved, miner.funnel, out, "mined", {"skipped": miner.skipped, "warnings": miner.warnings}, as_json)


def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The --out that the pairs were written to.")],
    as_json: options.Json = False,
) -> None:
    """Accept or reject the pairs that the verifier was unsure of. Accepted ones join FILE."""
    with reported_errors(as_json=as_json):
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            for couple in reviews.waiting_couples(file):
                if reviews.decision(couple) is not None:
                    continue
                view.show_couple(messages, couple)
                choice = Prompt.ask("Accept, reject, skip or quit?", console=messages, choices=list("arsq"))
                if choice == "q":
                    break
                if choice != "s":
                    reviews.decide(couple, accept=choice == "a")
        counts = reviews.apply_decisions(file)
    summary = "Accepted {accepted} pairs and rejected {rejected}. {waiting} are waiting.".format(**counts)
    print(json.dumps(counts) if as_json else summary)


def audit(
    file: Annotated[str, Argument(metavar="FILE", help="Pairs, or the rows that the paper released.")],
    as_json: options.Json = False,
) -> None:
    """Report how well length, position and leaked text predict the label, beside word overlap.

    Of images it measures file size, pixels, brightness and sharpness.

    Exits 1 if a shortcut is right on over 60% of pairs, or if pairs repeat or splits share a task or an image.
    """
    with reported_errors(as_json=as_json), stopped_by_signals("Nothing was changed.", as_json=as_json):
        with stray_output_to_stderr(), view.shown_progress() as progress:
            result = audit_pairs(read_pairs(file), lambda done: progress("Auditing", done, None))
        if not result.pairs:
            raise InputError(f"{file} holds no pairs. Make some with `ctxagent pairs mine`.")
    if as_json:
        print(json.dumps({"passed": result.passed, **dataclasses.asdict(result)}))
    else:
        view.show_audit(Console(highlight=False), result)
    raise typer.Exit(0 if result.passed else 1)


async def save_verified(source: PairSource, out: Path, model: ModelConfig | None) -> SavedPairs:
    async with open_cached_chat(model, view.show_notice) if model else contextlib.nullcontext() as verifier:
        return await save_pairs(source, out, verifier)
