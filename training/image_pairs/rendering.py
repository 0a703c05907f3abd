"""Re-rendering: each scene is drawn twice, which gives the exact answers and region."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path
from random import Random

from ctxagent.evals.making.splits import split_of
from ctxagent.store.image_files import keep_image
from ctxagent.store.pair import Pair, Split
from ctxagent.training.image_pairs.couples import Side, mirrored
from ctxagent.training.image_pairs.difference import exact_region
from ctxagent.training.image_pairs.scenes import Scene
from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.mine import Progress

VISIBLE = Filter("the change shows", "couples", "The two versions were drawn alike. Check that a font is installed.")
NEW = Filter("not drawn before", "couples", "Choose more kinds.")

_FAILURES_IN_A_ROW = 50


@dataclass
class Renderer:
    """The kinds take turns. A scene depends on the seed, its kind and its number, and its split on nothing else."""

    kinds: Mapping[str, Callable[[Random], Scene]]
    pairs: int
    seed: int
    split: Split | None
    scratch: Path
    progress: Progress
    evaluation: bool = False
    funnel: Funnel = field(default_factory=Funnel)

    def couples(self) -> Iterator[list[Pair]]:
        seen: set[Path] = set()
        turns, made, failures = cycle([self._scenes(kind) for kind in self.kinds]), 0, 0
        while made < self.pairs // 2 and failures < _FAILURES_IN_A_ROW:
            kind, name, scene = next(next(turns))
            pngs = [scene.draw(version) for version in (0, 1)]
            region, images = exact_region(*pngs), [keep_image(png, self.scratch) for png in pngs]
            failures += 1
            if self.funnel.passes(VISIBLE, bool(region)) and self.funnel.passes(NEW, seen.isdisjoint(images)):
                seen.update(images)
                made, failures = made + 1, 0
                self.progress("Drawing", made, self.pairs // 2)
                sides = [Side(images[own], scene.question, scene.answers[own], name, name) for own in (0, 1)]
                yield mirrored(*sides, kind=kind, region=region, split=split_of(name), evaluation=self.evaluation)

    def _scenes(self, kind: str) -> Iterator[tuple[str, str, Scene]]:
        for number in count():
            name = f"{kind} {number} of seed {self.seed}"
            if self.split in (None, split_of(name)):
                yield kind, name, self.kinds[kind](Random(name))
