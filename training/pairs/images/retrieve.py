"""`ctxagent pairs retrieve`: pairs of images that look alike, are asked alike, and have different answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageChops

from ctxagent.common.extras import optional
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.images import read_picture
from ctxagent.store.pair import VisualQuestion
from ctxagent.training.pairs.funnel import WITHIN_COUNT, Filter, Funnel, Progress
from ctxagent.training.pairs.images.difference import largest_difference
from ctxagent.training.pairs.images.pool import ImagePairs, PooledImage, meanings, mirror_images, read_pool
from ctxagent.training.pairs.mirroring import MirroredPair

if TYPE_CHECKING:
    from ctxagent.training.pairs.images.nearest import Nearest

NEAR = Filter("near neighbours", "couples", "Give more than one image.")
FREE = Filter("in no other couple", "couples", "Give more images.")
SAME_SPLIT = Filter("same split", "couples", "The images that look alike are in different splits.")
DIFFERENT = Filter("different answers", "couples", "The images that look alike have the same answers.")
RELATED = Filter("related questions", "couples", "Lower --min-relatedness.")
NO_COPY = Filter("no copy of an image", "couples", "The images that look alike are copies of each other.")

_QUESTIONS_COMPARED = 16
_COPIES_ARE_OVER = 0.9
_THUMBNAIL = 192
_GREY_NOISE, _COLOUR_NOISE = 40, 100  # JPEG blurs colour far more than brightness.


@dataclass(frozen=True)
class RetrievalSettings:
    embedder: str = "google/siglip2-base-patch16-512"
    min_similarity: float = 0.85
    min_relatedness: float = 0.5
    count: int = 2000


def retrieve(sources: Sequence[str], search: RetrievalSettings, progress: Progress) -> ImagePairs:
    nearest = optional("ctxagent.training.pairs.images.nearest", "images")
    embeddings = optional("ctxagent.training.pairs.images.embeddings", "images")
    found = ImagePairs()
    entries, vectors = embeddings.embed(read_pool(sources, found, progress), search.embedder, found, progress)
    if entries:
        for mirrored in _choose(entries, nearest.find_nearest(vectors, progress), search, found.funnel):
            found.made.append(mirrored)
            progress("Choosing", len(found.made), search.count // 2)
    return found


def _choose(
    entries: list[PooledImage], nearest: "Nearest", search: RetrievalSettings, funnel: Funnel
) -> Iterator[MirroredPair]:
    """Yield the matches that pass every filter. An image joins one at most, and so one split.

    Those with one question come first, since their near miss has all that it names. Then the most similar.
    """
    matches, similarities = nearest.matches()
    similar, best = int((similarities >= search.min_similarity).sum()), similarities.max(initial=0)
    funnel.add(NEAR, kept=len(matches))
    step = Filter("similar enough", "couples", f"The most similar couple is at {best:.3f}. Lower --min-similarity.")
    funnel.add(step, kept=similar, dropped=len(matches) - similar)
    funnel.add(WITHIN_COUNT, dropped=similar)
    taken: set[int] = set()

    def has_copy(own: int, other: int) -> bool:
        """Whether `own` has a copy. Here both would support the answer, and elsewhere they could be in two splits."""
        close = nearest.indexes[own][nearest.similarities[own] > _COPIES_ARE_OVER].tolist()
        rivals = [other, *taken.intersection(close)]
        return any(_are_copies(entries[own].image, entries[rival].image) for rival in rivals)

    asked = [{each.question for each in entry.questions} for entry in entries]
    firsts, seconds = matches[:similar].T.tolist()
    for place in sorted(range(similar), key=lambda place: asked[firsts[place]].isdisjoint(asked[seconds[place]])):
        if len(taken) + 2 > search.count:
            break
        funnel.add(WITHIN_COUNT, kept=1, dropped=-1)
        a, b = firsts[place], seconds[place]
        first, second = entries[a], entries[b]
        if (
            funnel.passes(FREE, a not in taken and b not in taken)
            and funnel.passes(SAME_SPLIT, first.split == second.split)
            and (best_two := _best_questions(first, second, search.min_relatedness, funnel))
            and funnel.passes(NO_COPY, not has_copy(a, b) and not has_copy(b, a))
        ):
            taken |= {a, b}
            yield mirror_images(
                first.side(best_two[0]),
                second.side(best_two[1]),
                kind="retrieved",
                similarity=min(1, round(float(similarities[place]), 3)),
                split=first.split or split_of(min(first.digest, second.digest)),
                evaluation=first.evaluation or second.evaluation,
            )


def _best_questions(
    first: PooledImage, second: PooledImage, least: float, funnel: Funnel
) -> tuple[VisualQuestion, VisualQuestion] | None:
    """The most related two whose answers differ. None is taken that the other image is known to answer alike."""
    options, shared = [], set()
    for one, other in product(first.questions[:_QUESTIONS_COMPARED], second.questions[:_QUESTIONS_COMPARED]):
        if meanings(one).isdisjoint(meanings(other)):
            options.append((one, other))
        elif one.question == other.question:
            shared.add(one.question)
    options = [both for both in options if shared.isdisjoint(each.question for each in both)]
    if not funnel.passes(DIFFERENT, bool(options)):
        return None
    best = max(options, key=_relatedness)
    return best if funnel.passes(RELATED, _relatedness(best) >= least) else None


def _relatedness(both: tuple[VisualQuestion, VisualQuestion]) -> float:
    """Of the words of either, the share that are in both."""
    one, other = (set(re.findall(r"\w+", each.question.casefold())) for each in both)
    return len(one & other) / (len(one | other) or 1)


def _are_copies(first: Path, second: Path) -> bool:
    """Whether two files show the same picture, whatever their sizes and formats."""
    both = [_thumbnail(first), _thumbnail(second)]
    both = [picture.resize(min(each.size for each in both), Image.Resampling.BILINEAR) for picture in both]
    grey = ImageChops.difference(*(picture.convert("L") for picture in both))
    return not any(grey.histogram()[_GREY_NOISE:]) and not any(largest_difference(*both).histogram()[_COLOUR_NOISE:])


@lru_cache(maxsize=1024)
def _thumbnail(path: Path) -> Image.Image:
    """Shrink a picture to half its size at most, where the blur of a scaled-down copy no longer shows."""
    picture = read_picture(path)
    side = min(_THUMBNAIL, (min(picture.size) + 1) // 2)
    return picture.resize((side, side), Image.Resampling.BILINEAR)
