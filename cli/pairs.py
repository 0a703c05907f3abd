"""`ctxagent pairs`: making pairs from runs, from code and from images, and then checking them."""

import asyncio
import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.panel import Panel
from rich.prompt import Prompt
from rich.table import Column, Table
from rich.text import Text
from typer import Argument

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT, flag, option
from ctxagent.cli.output import Printer, print_problems
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.text import printable
from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.spec import model_of, parse_model_spec
from ctxagent.store.config import ModelConfig
from ctxagent.store.pair import ImagePair, Pair, Split, couples_of
from ctxagent.training.pairs import review as reviews
from ctxagent.training.pairs.audit import LIMIT, Audit, audit_pairs
from ctxagent.training.pairs.cached_chat import open_cached_chat
from ctxagent.training.pairs.funnel import Funnel
from ctxagent.training.pairs.images import render as rendering
from ctxagent.training.pairs.images import retrieve as retrieval
from ctxagent.training.pairs.images.difference import MOST_CHANGED
from ctxagent.training.pairs.images.edit import Editing
from ctxagent.training.pairs.images.editor import Editor
from ctxagent.training.pairs.images.pool import ImagePairs
from ctxagent.training.pairs.images.render import RenderSettings
from ctxagent.training.pairs.images.retrieve import RetrievalSettings
from ctxagent.training.pairs.neighbours.make import (
    KINDS,
    Kind,
    NeighbourSettings,
    SavedNeighbours,
    known_splits,
    save_neighbours,
    save_probe_set,
)
from ctxagent.training.pairs.runs.matching import MiningSettings
from ctxagent.training.pairs.runs.mine import Miner
from ctxagent.training.pairs.saving import PairSource, SavedPairs, check_out, save_pairs
from ctxagent.viewer.contact_sheet import contact_sheet

FILTERS, TEXT, VERIFIER = "Filters", "Text", "Verifier"

_RUNS_HELP = "Trajectory files, folders or a data set on the Hub, as for `pairs mine`. Repeatable."
_REPOS_HELP = "Folders or git URLs. Their code is read, and never run."
_IMAGE_KINDS = "; ".join(f"`{group}`, or one of {', '.join(kinds)}" for group, kinds in rendering.GROUPS.items())

Out = Annotated[Path, option("FILE", "The JSON Lines file for the pairs. It is replaced.", OUTPUT)]
VerifierUrl = Annotated[str | None, option("URL", "An endpoint whose model checks each pair.", VERIFIER)]
VerifierModel = Annotated[str | None, option("NAME", "The model that checks each pair.", VERIFIER)]
Tasks = Annotated[str | None, option("FILE|DATASET", "The tasks of the runs, which give their splits.")]
MaxTokens = Annotated[int, option("N", "The longest question, in tokens, with both contexts.", min=100, max=10**7)]
Tokenizer = Annotated[
    str | None, option("NAME", "Count tokens with this model's tokenizer. By default they are estimated.")
]
Seed = Annotated[int, option("N", "The random seed. The same sources and seed give the same pairs.")]
OnlySplit = Annotated[Split | None, option(None, "Make only pairs of this split.")]
Questions = Annotated[
    list[str], Argument(metavar="QUESTIONS...", help="Questions about images: files, or OWNER/NAME:SPLIT on the Hub.")
]
Count = Annotated[int, option("N", "Stop at N pairs, before any verifier.", min=2, max=10**6)]


@contextlib.contextmanager
def _working(consequence: str, status: str, as_json: bool) -> Iterator[ProgressDisplay]:
    """Show progress and report errors. If a signal stops the work, the user is told the `consequence`."""
    stopping = stopped_by_signals(consequence, as_json=as_json)
    with (
        reported_errors(as_json=as_json),
        stopping,
        stray_output_to_stderr(),
        ProgressDisplay(status=status) as progress,
    ):
        yield progress


def mine(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Trajectory files, folders, or OWNER/NAME:SPLIT on the Hub.")
    ],
    out: Out,
    tasks: Annotated[
        str | None, option("FILE|DATASET", "The runs' tasks, for their repositories, commits and splits.")
    ] = None,
    strict: Annotated[bool, flag("--strict", "Pair only runs on the same commit, as the paper does.", FILTERS)] = False,
    resolved: Annotated[bool, flag("--resolved", "Take only runs that resolved their task.", FILTERS)] = False,
    min_relatedness: Annotated[
        float, option("SHARE", "The least share of words that the two issues have in common.", FILTERS, min=0, max=1)
    ] = MiningSettings.min_relatedness,
    per_run: Annotated[
        int, option("N", "Pair a run with at most N others.", FILTERS, min=1, max=24)
    ] = MiningSettings.per_run,
    count: Annotated[int, option("N", "Stop at N pairs, the closest first.", FILTERS, min=2)] = MiningSettings.count,
    max_tokens: Annotated[
        int, option("N", "The longest question, in tokens, with both contexts.", TEXT, min=100, max=10**8)
    ] = MiningSettings.max_tokens,
    tokenizer: Annotated[
        str | None, option("NAME", "Count tokens with this model's tokenizer. By default they are estimated.", TEXT)
    ] = None,
    prose: Annotated[
        bool, option(None, "Keep what the model said before its first edit.", TEXT)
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
    with _working(consequence, "Looking for runs", as_json) as progress:
        config = options.read_config(config_file, settings, model={"base_url": base_url, "name": model})
        miner = Miner(paths, wanted, progress.count)
        saved = asyncio.run(_save_verified(miner, out, config.model if base_url or model else None, progress))
    _report_saved(saved, miner.funnel, out, "mined", miner.skipped, miner.warnings, as_json)


async def _save_verified(
    source: PairSource, out: Path, model: ModelConfig | None, progress: ProgressDisplay
) -> SavedPairs:
    async with open_cached_chat(model, progress) if model else contextlib.nullcontext() as verifier:
        return await save_pairs(source, out, verifier)


def _report_saved(
    saved: SavedPairs,
    funnel: Funnel,
    out: Path,
    status: str,
    skipped: Sequence[Skipped],
    warnings: Sequence[Skipped],
    as_json: bool,
) -> NoReturn:
    print_problems(skipped, warnings)
    why = "" if saved.pairs else f"No pairs. {funnel.why_empty()}"
    if as_json:
        result = {"status": status if saved.pairs else "no_pairs", "out": str(out), **vars(saved)}
        result |= {"funnel": funnel.rows(), "explanation": why}
        result |= {"skipped": [each._asdict() for each in skipped], "warnings": [each._asdict() for each in warnings]}
        print(json.dumps(result))
    else:
        printer = Printer()
        table = Table(
            "Filter",
            "Of",
            Column("Dropped", justify="right"),
            Column("Left", justify="right"),
            box=None,
            pad_edge=False,
        )
        for step, (kept, dropped) in funnel.counts.items():
            table.add_row(step.name, step.unit, f"{dropped:,}", f"{kept:,}")
        printer.console.print(table)
        wrote = f"Wrote {saved.pairs:,} pairs to {out}, two for each couple."
        printer.line(why or f"{wrote} {_describe_splits(saved.splits, saved.evaluation)}")
        if saved.uncertain:
            printer.line(f"{saved.uncertain:,} uncertain pairs wait for `ctxagent pairs review {out}`.")
    raise typer.Exit(0 if saved.pairs else 1)


def _describe_splits(splits: dict[str, int], evaluation: int) -> str:
    text = "Splits: " + ", ".join(f"{count:,} {name}" for name, count in splits.items()) + "." if splits else ""
    return text + (f" {evaluation:,} draw on an evaluation set, which training refuses." if evaluation else "")


def neighbours(
    out: Out,
    repos: Annotated[list[str] | None, Argument(metavar="[REPO]...", help=_REPOS_HELP)] = None,
    runs: Annotated[list[str] | None, option("PATH", _RUNS_HELP)] = None,
    kind: Annotated[
        list[str] | None, option("|".join(KINDS), "Make only pairs of this kind. Repeatable.", show_default=False)
    ] = None,
    count: Annotated[
        int, option("N", "The number of pairs, shared among the kinds.", min=2, max=10**8)
    ] = NeighbourSettings.count,
    max_tokens: MaxTokens = NeighbourSettings.max_tokens,
    pad: Annotated[bool, flag("--pad", "Spread lengths from 1k to --max-tokens, with other code.")] = False,
    tokenizer: Tokenizer = None,
    seed: Seed = 0,
    split: OnlySplit = None,
    tasks: Tasks = None,
    splits_from: Annotated[
        list[str] | None, option("FILE", "Pairs mined from the same runs, whose splits are kept.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make pairs whose contexts differ in one decisive line, from real repositories and runs.

    Exits 0 with pairs, 1 when there are none, and 2 on bad input.
    """
    with _working(f"{out} is as it was.", "Reading the sources", as_json) as progress:
        kinds, splits = _kinds(kind or []), known_splits(tasks, splits_from or [])
        recipe = NeighbourSettings(
            repos or (), runs or (), kinds, count, max_tokens, pad, tokenizer, seed, split, splits
        )
        made = save_neighbours(recipe, out, progress.count)
    _report_neighbours(made, out, as_json)


def probe_set(
    out: Out,
    repos: Annotated[list[str], Argument(metavar="REPO...", help=_REPOS_HELP)],
    runs: Annotated[list[str], option("PATH", _RUNS_HELP)],
    count: Annotated[
        int, option("N", "The number of trajectory pairs, and of near neighbours.", min=2, max=10**4)
    ] = 200,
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
    with _working(f"{out} is as it was.", "Looking for runs", as_json) as progress:
        recipe = NeighbourSettings(
            repos, runs, KINDS, count, max_tokens, True, tokenizer, seed, split, known_splits(tasks, [])
        )
        made = save_probe_set(recipe, tasks, out, progress.count)
    _report_neighbours(made, out, as_json)


def _kinds(names: list[str]) -> list[Kind]:
    if unknown := sorted(set(names) - set(KINDS)):
        raise InputError(f"There is no kind `{unknown[0]}`. Choose among {', '.join(KINDS)}.")
    return [kind for kind in KINDS if kind in names or not names]


def _report_neighbours(made: SavedNeighbours, out: Path, as_json: bool) -> NoReturn:
    print_problems(made.skipped)
    if as_json:
        result = {"status": "made" if made.pairs else "no_pairs", "out": str(out), **vars(made)}
        print(json.dumps(result | {"skipped": [each._asdict() for each in made.skipped]}))
    else:
        if made.pairs:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in made.kinds.most_common())
            splits = _describe_splits(made.splits, made.evaluation)
            print(printable(f"Wrote {made.pairs:,} pairs to {out}: {kinds}. {splits}"))
        if made.explanation:
            print(printable(made.explanation))
    raise typer.Exit(0 if made.pairs else 1)


def render(
    out: Out,
    pages: Annotated[
        list[Path] | None, Argument(metavar="[PAGE]...", help="Your own HTML files, or folders of them.")
    ] = None,
    kind: Annotated[list[str] | None, option("NAME", f"{_IMAGE_KINDS}. Repeatable.")] = None,
    count: Count = RenderSettings.count,
    seed: Annotated[int, option("N", "The same seed gives the same pairs.")] = 0,
    split: Annotated[Split | None, option(None, "Make only pairs of this split.")] = None,
    probe: Annotated[
        bool, flag("--probe", "Make pairs for `eval probe`: they are of the test split, and never trained on.")
    ] = False,
    chromium: Annotated[
        str | None, option("PATH", "The browser that draws the pages. By default it is looked for.")
    ] = None,
    base_url: VerifierUrl = None,
    model: VerifierModel = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make image pairs by drawing a chart or a web page twice, with one value or label changed.

    Exits 0 with pairs, 1 when there are none, 2 on bad input, and 3 when the browser or the verifier's server fails.
    """
    drawing = RenderSettings(
        kind or (), pages or (), count, seed, split or ("test" if probe else None), probe, chromium
    )
    verifier = _model_config(config_file, settings, base_url, model, as_json) if base_url or model else None
    _make_image_pairs(
        lambda scratch, progress: rendering.render(drawing, scratch, progress.count), out, verifier, "", as_json
    )


def retrieve(
    questions: Questions,
    out: Out,
    embedder: Annotated[
        str, option("NAME", "An image encoder: a Hugging Face name or a folder.")
    ] = RetrievalSettings.embedder,
    min_similarity: Annotated[
        float, option("COSINE", "The least cosine similarity of the two images' embeddings.", FILTERS, min=0, max=1)
    ] = RetrievalSettings.min_similarity,
    min_relatedness: Annotated[
        float, option("SHARE", "The least share of words that the two questions have in common.", FILTERS, min=0, max=1)
    ] = RetrievalSettings.min_relatedness,
    count: Count = RetrievalSettings.count,
    base_url: VerifierUrl = None,
    model: VerifierModel = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make image pairs by finding images that look alike and have different answers.

    Exits 0 with pairs, 1 when the filters leave none, 2 on bad input, and 3 when the verifier's server fails.
    """
    search = RetrievalSettings(embedder, min_similarity, min_relatedness, count)
    verifier = _model_config(config_file, settings, base_url, model, as_json) if base_url or model else None
    kept = "The embeddings so far are kept."
    _make_image_pairs(
        lambda _, progress: retrieval.retrieve(questions, search, progress.count), out, verifier, kept, as_json
    )


def edit(
    questions: Questions,
    out: Out,
    editor: Annotated[str, option("NAME[@URL]", "The image model, at --base-url unless it has a URL.", MODEL)],
    base_url: options.BaseUrl = None,
    model: Annotated[str | None, option("NAME", "The vision model that proposes and verifies.", MODEL)] = None,
    edit_option: Annotated[
        list[str] | None, option("KEY=VALUE", "A request field for the editor, as in quality=low. Repeatable.", MODEL)
    ] = None,
    limit: Annotated[int, option("N", "The most images to edit, and so to pay for.", min=1)] = 100,
    max_change: Annotated[
        float, option("SHARE", "The largest share of an image that an edit may change.", FILTERS, min=0, max=1)
    ] = MOST_CHANGED,
    verify: Annotated[bool, option(None, "Have the model check each pair.", FILTERS)] = True,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make image pairs by having an image model change each image so that its answer changes.

    Exits 0 with pairs, 1 when the filters leave none, 2 on bad input, and 3 when a server fails.
    """
    proposing = _model_config(config_file, settings, base_url, model, as_json)

    def configure(own: dict[str, Any]) -> ModelConfig:
        own = {"base_url": base_url} | {name: value for name, value in own.items() if value}
        return options.read_config(config_file, settings, model=own).model

    async def make(scratch: Path, progress: ProgressDisplay) -> ImagePairs:
        editing, fields = model_of(editor, configure), _editor_fields(edit_option or [])
        if not proposing.base_url or not editing.base_url or not parse_model_spec(editor).name:
            raise InputError("Give the vision model's endpoint with --base-url, and --editor as NAME or NAME@URL.")
        async with (
            open_cached_chat(proposing, progress) as proposer,
            Endpoint(editing, progress) as endpoint,
        ):
            return await Editing(proposer, Editor(endpoint, fields), max_change, scratch, progress.count).run(
                questions, limit
            )

    kept = "The proposals and edits so far are kept."
    _make_image_pairs(lambda *given: asyncio.run(make(*given)), out, proposing if verify else None, kept, as_json)


def _model_config(
    file: Path | None, settings: list[str] | None, url: str | None, name: str | None, as_json: bool
) -> ModelConfig:
    with reported_errors(as_json=as_json):
        return options.read_config(file, settings, model={"base_url": url, "name": name}).model


def _editor_fields(given: list[str]) -> dict[str, str]:
    fields = {name: value for name, _, value in (each.partition("=") for each in given)}
    if not all(fields) or not all(fields.values()):
        raise InputError("--edit-option takes KEY=VALUE, as in `--edit-option quality=low`.")
    return fields


def _make_image_pairs(
    make: Callable[[Path, ProgressDisplay], ImagePairs],
    out: Path,
    verifier: ModelConfig | None,
    kept: str,
    as_json: bool,
) -> NoReturn:
    """Run `make` in a scratch folder, then verify and save its pairs. `kept` says what outlives an interruption."""
    with (
        _working(f"{out} is as it was. {kept}".strip(), "Starting", as_json) as progress,
        tempfile.TemporaryDirectory(dir=state_dir(), prefix="images-") as scratch,
    ):
        check_out(out)
        if verifier:
            asyncio.run(_check_verifier(verifier, progress))
        found = make(Path(scratch), progress)
        found.progress = progress.count
        saved = asyncio.run(_save_verified(found, out, verifier, progress))
    _report_saved(saved, found.funnel, out, "made", found.skipped, [], as_json)


async def _check_verifier(verifier: ModelConfig, progress: ProgressDisplay) -> None:
    """Fail before the long work if the verifier cannot be reached."""
    async with open_cached_chat(verifier, progress):
        pass


def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The --out that the pairs were written to.")],
    as_json: options.Json = False,
) -> None:
    """Accept or reject the pairs that the verifier was unsure of. Accepted ones join FILE."""
    messages = Printer(stderr=True)
    with reported_errors(as_json=as_json):
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            for mirrored in reviews.waiting_pairs(file):
                if reviews.decision(mirrored) is not None:
                    continue
                _show_mirrored(messages, mirrored)
                choice = Prompt.ask("Accept, reject, skip or quit?", console=messages.console, choices=list("arsq"))
                if choice == "q":
                    break
                if choice != "s":
                    reviews.decide(mirrored, accept=choice == "a")
        counts = reviews.apply_decisions(file)
    summary = "Accepted {accepted} pairs and rejected {rejected}. {waiting} are waiting.".format(**counts)
    print(json.dumps(counts) if as_json else summary)


def _show_mirrored(printer: Printer, mirrored: Sequence[Pair]) -> None:
    """Print each context once, after the issue and the patch that it should support."""
    for number, pair in enumerate(mirrored, 1):
        titles = ("Question", "Answer", "Image") if isinstance(pair, ImagePair) else ("Issue", "Patch", "Run")
        parts = dict(zip(titles, (pair.query, pair.answer, pair.supporting), strict=True))
        parts |= {"Near miss": pair.near_miss} if len(mirrored) == 1 else {}
        for title, text in parts.items():
            printer.console.print(Panel(Text(printable(text)), title=f"{title} {number}", title_align="left"))
    for number, pair in enumerate(mirrored, 1):
        printer.line(f"Pair {number}: {pair.verdict}")
    if images := [pair for pair in mirrored if isinstance(pair, ImagePair)]:
        write_atomically(sheet := state_dir("reviews") / "couple.png", contact_sheet([images]))
        printer.line(f"Both images, side by side: {sheet}")


def audit(
    file: Annotated[str, Argument(metavar="FILE", help="Pairs, or the rows that the paper released.")],
    as_json: options.Json = False,
) -> None:
    """Report how well length, position and leaked text predict the label, beside word overlap.

    Of images it measures file size, pixels, brightness and sharpness.

    Exits 1 if a shortcut is right on over 60% of pairs, or if pairs repeat or splits share a task or an image.
    """
    with _working("Nothing was changed.", "Reading the pairs", as_json) as progress:
        result = audit_pairs(read_pairs(file), lambda done: progress.count("Auditing", done))
        if not result.pairs:
            raise InputError(f"{file} holds no pairs. Make some with `ctxagent pairs mine`.")
    if as_json:
        print(json.dumps({"passed": result.passed, **dataclasses.asdict(result)}))
    else:
        _show_audit(Printer(), result)
    raise typer.Exit(0 if result.passed else 1)


def _show_audit(printer: Printer, audit: Audit) -> None:
    table = Table("Predictor", "Right", "95% interval", "Favours", "Ties", "", box=None, pad_edge=False)
    for each in audit.predictors:
        verdict = Text(f"over {LIMIT:.0%}", "bold red") if each.fails else "ok" if each.is_shortcut else "difficulty"
        interval = "{:.0%} to {:.0%}".format(*each.interval)
        table.add_row(each.name, f"{each.accuracy:.1%}", interval, each.favours, f"{each.ties:,}", verdict)
    printer.console.print(table)
    printer.line(
        f"{audit.pairs:,} pairs of {audit.couples:,} couples. {_describe_splits(audit.splits, audit.evaluation)}"
    )
    if audit.duplicates:
        printer.line(f"{audit.duplicates:,} pairs repeat earlier ones. Remove them.")
    if shared := audit.in_several_splits:
        things = f"{len(shared):,} tasks, runs or images, such as {shared[0]},"
        printer.line(f"{things} are in several splits. Make their pairs in one go.")


def sheet(
    file: Annotated[str, Argument(metavar="FILE", help="A file of image pairs.")],
    out: Annotated[Path, option("FILE.png", "The image to write. It is replaced.", OUTPUT)],
    limit: Annotated[int, option("N", "Show N couples of images.", min=1, max=100)] = 8,
    skip: Annotated[int, option("N", "Pass over the first N couples.", min=0, max=10**9)] = 0,
    as_json: options.Json = False,
) -> None:
    """Draw image pairs side by side, with their questions, answers and changed regions."""
    with reported_errors(as_json=as_json), stopped_by_signals("Nothing was changed.", as_json=as_json):
        if out.suffix.lower() != ".png":
            raise InputError(f"--out {out} does not end in .png. Give a name such as sheet.png.")
        pairs = (pair for pair in read_pairs(file) if isinstance(pair, ImagePair))
        if not (couples := list(islice(couples_of(pairs), skip, skip + limit))):
            raise InputError(f"{file} holds no image pairs{' past --skip' if skip else ''}. Check the file.")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, contact_sheet(couples))
    result = {"out": str(out), "couples": len(couples)}
    print(json.dumps(result) if as_json else "Drew {couples} couples in {out}.".format(**result))
