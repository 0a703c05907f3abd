"""`ctxagent pairs render`: each scene is drawn twice, which gives the exact answers and region."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.images import keep_image, open_picture
from ctxagent.store.pair import Split
from ctxagent.training.pairs.funnel import Filter, Progress
from ctxagent.training.pairs.images import pages
from ctxagent.training.pairs.images.browser import Browser
from ctxagent.training.pairs.images.difference import LOCAL, MOST_CHANGED, VISIBLE, exact_region, share_of
from ctxagent.training.pairs.images.pool import ImageContext, ImagePairs, mirror_images
from ctxagent.training.pairs.images.scenes import Scene

CHARTS = ("large-number", "large-title", "large-bars", "bars", "lines", "heatmap", "pie")
GROUPS = {"charts": CHARTS, "pages": pages.KINDS}

SCENES = Filter(
    "has something to change",
    "couples",
    "No page in the split has a table with headings, a labelled field, a description list or a main heading.",
)
NEW = Filter("not drawn before", "couples", "Choose more kinds.")

_FAILURES_IN_A_ROW = 50


@dataclass(frozen=True)
class RenderSettings:
    """`kinds` may name groups. With `pages`, those files are changed, and no page is made up."""

    kinds: Sequence[str] = ()
    pages: Sequence[Path] = ()
    count: int = 200
    seed: int = 0
    split: Split | None = None
    evaluation: bool = False
    chromium: str | None = None


def render(drawing: RenderSettings, scratch: Path, progress: Progress) -> ImagePairs:
    """Draw a scene of each kind in turn, until there are enough pairs or the kinds run dry."""
    found, wanted, failures = ImagePairs(), drawing.count // 2, 0
    sources: dict[Path, str] = {}
    found.funnel.add(SCENES)
    with _streams(drawing) as streams:
        turns = deque(streams.items())
        while turns and len(found.made) < wanted and failures < _FAILURES_IN_A_ROW:
            kind, stream = turns.popleft()
            if scene := next(stream, None):
                turns.append((kind, stream))
                found.funnel.add(SCENES, kept=1)
                failures = 0 if _add(scene, kind, drawing, scratch, sources, found) else failures + 1
                progress("Drawing", len(found.made), wanted)
    return found


def _add(
    scene: Scene, kind: str, drawing: RenderSettings, scratch: Path, sources: dict[Path, str], found: ImagePairs
) -> bool:
    pngs = scene.draw()
    first, second = (open_picture(png, scene.source) for png in pngs)
    region, passes = exact_region(first, second), found.funnel.passes
    if not passes(VISIBLE, bool(region)) or not region or not passes(LOCAL, share_of(region, first) <= MOST_CHANGED):
        return False
    images = [keep_image(png, scratch) for png in pngs]
    # A page as it stands is in each of its mirrored pairs. An image of another source could be in another split.
    if not passes(NEW, images[1] not in sources and sources.get(images[0], scene.source) == scene.source):
        return False
    sources |= dict.fromkeys(images, scene.source)
    sides = [
        ImageContext(images[own], scene.question, scene.answers[own], scene.source, scene.source) for own in (0, 1)
    ]
    split = split_of(scene.source)
    found.made.append(mirror_images(*sides, kind=kind, region=region, split=split, evaluation=drawing.evaluation))
    return True


@contextlib.contextmanager
def _streams(drawing: RenderSettings) -> Iterator[dict[str, Iterator[Scene]]]:
    kinds, files = _kinds(drawing), pages.html_files(drawing.pages)
    with contextlib.ExitStack() as stack:
        streams = {}
        for kind in (kind for kind in kinds if kind in CHARTS):
            charts = optional("ctxagent.training.pairs.images.charts", "plots")
            streams[kind] = _seeded(kind, getattr(charts, kind.replace("-", "_")), drawing)
        if page_kinds := [kind for kind in kinds if kind in pages.KINDS]:
            browser = stack.enter_context(Browser(drawing.chromium))
            for kind in page_kinds:
                own = pages.scenes_of_files(browser, kind, files, drawing.seed, drawing.split)
                streams[kind] = own if files else _seeded(kind, partial(pages.made_up, browser, kind), drawing)
        yield streams


def _kinds(drawing: RenderSettings) -> list[str]:
    names = drawing.kinds or ["pages" if drawing.pages else "charts"]
    kinds = list(dict.fromkeys(kind for name in names for kind in GROUPS.get(name, [name])))
    known = [*CHARTS, *pages.KINDS]
    if unknown := [kind for kind in kinds if kind not in known]:
        raise InputError(f"There is no kind `{unknown[0]}`. Choose among {', '.join([*GROUPS, *known])}.")
    if drawing.pages and not set(kinds) & set(pages.KINDS):
        raise InputError("Those kinds are charts, which use no page. Add `--kind pages`, or leave the pages out.")
    return kinds


def _seeded(kind: str, make: Callable[[Random], Scene], drawing: RenderSettings) -> Iterator[Scene]:
    """Yield scenes without end. A scene and its split depend on the seed, the kind and its number alone."""
    for source in (f"{kind} {number} of seed {drawing.seed}" for number in count()):
        if drawing.split in (None, split_of(source)):
            yield make(Random(source))._replace(source=source)
