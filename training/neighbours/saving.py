"""Writing near neighbours, and a probe set of mined pairs and near neighbours."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from random import Random

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.selection.pair_file import read_pairs
from ctxagent.store.errors import InputError
from ctxagent.store.home import replacing
from ctxagent.store.pair import Pair, Split
from ctxagent.training.neighbours.make import Maker, Recipe
from ctxagent.training.pairs import review
from ctxagent.training.pairs.index import read_task_facts
from ctxagent.training.pairs.mine import Miner, Progress
from ctxagent.training.pairs.saving import check_out
from ctxagent.training.pairs.settings import Settings


@dataclass
class Made:
    """All numbers count pairs. `explanation` says why there are fewer than were asked for."""

    pairs: int = 0
    evaluation: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    explanation: str = ""
    skipped: list[Skipped] = field(default_factory=list)


def save_neighbours(recipe: Recipe, out: Path, progress: Progress) -> Made:
    _check(recipe, out)
    maker = Maker(recipe, out, progress)
    made = _save(maker.couples(), out)
    return replace(made, explanation=maker.shortfall(made.pairs), skipped=maker.skipped)


def save_probe_set(recipe: Recipe, tasks: str | None, out: Path, progress: Progress) -> Made:
    """`recipe.count` pairs of either sort, all marked for evaluation. Any first part of the file is a fair sample."""
    _check(recipe, out)
    # With a split, there is no telling how many must be mined to find enough in it.
    most = 10**9 if recipe.split else recipe.count
    settings = Settings(count=most, max_tokens=recipe.max_tokens, tokenizer=recipe.tokenizer, tasks=tasks)
    miner = Miner(recipe.runs, settings, progress)
    mined = list(islice((each for each in miner.couples() if recipe.split in (None, each[0].split)), recipe.count // 2))
    maker = Maker(replace(recipe, splits={**recipe.splits, **_splits_of(chain(*mined))}), out, progress)
    neighbours = list(maker.couples())
    for couples in (mined, neighbours):
        Random(recipe.seed).shuffle(couples)
    mixed = filter(None, chain(*zip_longest(mined, neighbours)))
    made = _save(([pair.model_copy(update={"evaluation": True}) for pair in couple] for couple in mixed), out)
    reasons = [maker.shortfall(2 * len(neighbours))]
    if len(mined) < recipe.count // 2:
        cure = miner.funnel.why_empty() or "Give more runs."
        reasons.insert(0, f"The runs give {2 * len(mined):,} of {recipe.count:,} trajectory pairs. {cure}")
    return replace(made, explanation=" ".join(reasons).strip(), skipped=miner.skipped)


def known_splits(tasks: str | None, pair_files: Sequence[str]) -> dict[str, Split]:
    """The split of each task that a task file or earlier pairs have placed."""
    facts = read_task_facts(tasks) if tasks else {}
    pairs = (row for file in pair_files for row in read_pairs(file) if isinstance(row, Pair))
    return _splits_of(pairs) | {name: each.split for name, each in facts.items() if each.split}


def _splits_of(pairs: Iterable[Pair]) -> dict[str, Split]:
    sides = ((side, pair.split) for pair in pairs for side in (pair.supporting_from, pair.near_miss_from))
    return {name: split for side, split in sides for name in (side.task, side.run) if name}


def _check(recipe: Recipe, out: Path) -> None:
    if not recipe.repos and not recipe.runs:
        raise InputError("Give a repository, or trajectories with --runs.")
    check_out(out)


def _save(couples: Iterator[list[Pair]], out: Path) -> Made:
    """If there are no pairs at all, an earlier file is left as it is."""
    made = Made()
    if first := next(couples, None):
        with replacing(out) as file:
            for couple in chain([first], couples):
                file.writelines(review.lines(couple))
                made.pairs += len(couple)
                made.evaluation += sum(pair.evaluation for pair in couple)
                made.kinds.update(pair.kind for pair in couple)
                made.splits.update(pair.split for pair in couple)
    return made
