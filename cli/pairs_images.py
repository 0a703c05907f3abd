"""`ctxagent pairs render`, `retrieve`, `edit` and `sheet`."""

import asyncio
import json
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli import pairs_view as view
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.pairs import FILTERS, VerifierModel, VerifierUrl, save_verified
from ctxagent.cli.pairs_view import Out
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.probed_models import model_of
from ctxagent.models.endpoint import Endpoint
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig
from ctxagent.store.pair import ImagePair, Split, couples_of
from ctxagent.training.pairs.cached_chat import open_cached_chat
from ctxagent.training.pairs.images import render as rendering
from ctxagent.training.pairs.images import retrieve as retrieval
from ctxagent.training.pairs.images.difference import MOST_CHANGED
from ctxagent.training.pairs.images.edit import Editing
from ctxagent.training.pairs.images.editor import Editor
from ctxagent.training.pairs.images.pool import ImagePairs
from ctxagent.training.pairs.images.render import RenderSettings
from ctxagent.training.pairs.images.retrieve import RetrievalSettings
from ctxagent.training.pairs.runs.mine import Progress
from ctxagent.training.pairs.saving import check_out
from ctxagent.viewer.contact_sheet import contact_sheet

_KINDS = "; ".join(f"`{group}`, or one of {', '.join(kinds)}" for group, kinds in rendering.GROUPS.items())

Questions = Annotated[
    list[str], Argument(metavar="QUESTIONS...", help="Questions about images: files, or OWNER/NAME:SPLIT on the Hub.")
]
Count = Annotated[int, Option(min=2, max=10**6, metavar="N", help="Stop at N pairs, before any verifier.")]


def render(
    out: Out,
    pages: Annotated[
        list[Path] | None, Argument(metavar="[PAGE]...", help="Your own HTML files, or folders of them.")
    ] = None,
    kind: Annotated[list[str] | None, Option(metavar="NAME", help=f"{_KINDS}. Repeatable.")] = None,
    count: Count = RenderSettings.count,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same pairs.")] = 0,
    split: Annotated[Split | None, Option(help="Only pairs of this split.")] = None,
    probe: Annotated[
        bool, Option("--probe", help="For `eval probe`: of the test split, and never trained on.")
    ] = False,
    chromium: Annotated[str | None, Option(metavar="PATH", help="The browser. Else it is looked for.")] = None,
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
    verifier = _model(config_file, settings, base_url, model, as_json) if base_url or model else None
    _run(lambda scratch, progress: rendering.render(drawing, scratch, progress), out, verifier, "", as_json)


def retrieve(
    questions: Questions,
    out: Out,
    embedder: Annotated[
        str, Option(metavar="NAME", help="An image encoder: a Hugging Face name or a folder.")
    ] = RetrievalSettings.embedder,
    min_similarity: Annotated[
        float, Option(min=0, max=1, metavar="COSINE", help="Of the two embeddings.", rich_help_panel=FILTERS)
    ] = RetrievalSettings.min_similarity,
    min_relatedness: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Of words common to both questions.", rich_help_panel=FILTERS)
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
    verifier = _model(config_file, settings, base_url, model, as_json) if base_url or model else None
    kept = "The embeddings so far are kept."
    _run(lambda _, progress: retrieval.retrieve(questions, search, progress), out, verifier, kept, as_json)


def edit(
    questions: Questions,
    out: Out,
    editor: Annotated[
        str,
        Option(metavar="NAME[@URL]", help="The image model, at --base-url unless it has a URL.", rich_help_panel=MODEL),
    ],
    base_url: options.BaseUrl = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The vision model that proposes and verifies.", rich_help_panel=MODEL)
    ] = None,
    edit_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="For the editor, as in quality=low. Repeatable.", rich_help_panel=MODEL),
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="The most images to edit, and so to pay for.")] = 100,
    max_change: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Of the image, for a local change.", rich_help_panel=FILTERS)
    ] = MOST_CHANGED,
    verify: Annotated[bool, Option(help="Have the model check each pair.", rich_help_panel=FILTERS)] = True,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make image pairs by having an image model change each image so that its answer changes.

    Exits 0 with pairs, 1 when the filters leave none, 2 on bad input, and 3 when a server fails.
    """
    proposing = _model(config_file, settings, base_url, model, as_json)

    def configure(own: dict[str, Any]) -> ModelConfig:
        own = {"base_url": base_url} | {name: value for name, value in own.items() if value}
        return load_config(config_file, options.overrides(settings, model=own)).model

    async def make(scratch: Path, progress: Progress) -> ImagePairs:
        editing, fields = model_of(editor, configure), _fields(edit_option or [])
        if not proposing.base_url or not editing.base_url or not editor.partition("@")[0].strip():
            raise InputError("Give the vision model's endpoint with --base-url, and --editor as NAME or NAME@URL.")
        async with (
            open_cached_chat(proposing, view.show_notice) as proposer,
            Endpoint(editing, view.show_notice) as endpoint,
        ):
            return await Editing(proposer, Editor(endpoint, fields), max_change, scratch, progress).run(
                questions, limit
            )

    kept = "The proposals and edits so far are kept."
    _run(lambda *given: asyncio.run(make(*given)), out, proposing if verify else None, kept, as_json)


def sheet(
    file: Annotated[str, Argument(metavar="FILE", help="Image pairs.")],
    out: Annotated[Path, Option(metavar="FILE.png", help="It is replaced.", rich_help_panel=OUTPUT)],
    limit: Annotated[int, Option(min=1, max=100, metavar="N", help="Couples to show.")] = 8,
    skip: Annotated[int, Option(min=0, max=10**9, metavar="N", help="Couples to pass over first.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Draw image pairs side by side, with their questions, answers and changed regions."""
    with reported_errors(as_json=as_json), stopped_by_signals("Nothing was changed.", as_json=as_json):
        if out.suffix.lower() != ".png":
            raise InputError(f"--out {out} does not end in .png. Give a name such as sheet.png.")
        pairs = (pair for pair in read_pairs(file) if isinstance(pair, ImagePair))
        if not (couples := list(islice(couples_of(pairs), skip, skip + limit))):
            raise InputError(f"{file} holds no image pairs{' past --skip' * bool(skip)}. Check the file.")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, contact_sheet(couples))
    result = {"out": str(out), "couples": len(couples)}
    print(json.dumps(result) if as_json else "Drew {couples} couples in {out}.".format(**result))


def _model(
    file: Path | None, settings: list[str] | None, url: str | None, name: str | None, as_json: bool
) -> ModelConfig:
    with reported_errors(as_json=as_json):
        return load_config(file, options.overrides(settings, model={"base_url": url, "name": name})).model


def _fields(given: list[str]) -> dict[str, str]:
    fields = {name: value for name, _, value in (each.partition("=") for each in given)}
    if not all(fields) or not all(fields.values()):
        raise InputError("--edit-option takes KEY=VALUE, as in `--edit-option quality=low`.")
    return fields


def _run(
    make: Callable[[Path, Progress], ImagePairs], out: Path, verifier: ModelConfig | None, kept: str, as_json: bool
) -> None:
    with (
        reported_errors(as_json=as_json),
        stopped_by_signals(f"{out} is as it was. {kept}".strip(), as_json=as_json),
        stray_output_to_stderr(),
        view.shown_progress("Starting") as progress,
        tempfile.TemporaryDirectory(dir=state_dir(), prefix="images-") as scratch,
    ):
        check_out(out)
        if verifier:
            asyncio.run(_check(verifier))
        found = make(Path(scratch), progress)
        found.progress = progress
        saved = asyncio.run(save_verified(found, out, verifier))
    view.show_saved(saved, found.funnel, out, "made", {"skipped": found.skipped, "warnings": []}, as_json)


async def _check(verifier: ModelConfig) -> None:
    """Before the long work."""
    async with open_cached_chat(verifier, view.show_notice):
        pass
