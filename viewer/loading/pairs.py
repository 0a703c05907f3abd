"""A page of a pairs file. A row that is no pair is named, and the rest are shown."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.evals.probe.pair_file import pair_of
from ctxagent.evals.rows import read_rows
from ctxagent.store.images import load_image, read_image_bytes
from ctxagent.store.pair import ImagePair, Pair, couples_of
from ctxagent.store.trajectory import Image
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.records import MirroredPairsView, PairsView

_TEXTS = ("query", "answer", "supporting", "near_miss")
_COUPLES_ON_A_PAGE, _CHARACTERS_ON_A_PAGE = 10, 100_000


class _Entry(NamedTuple):
    number: int
    kind: str
    split: str
    characters: int


class PairFilter(NamedTuple):
    """Which couples to show. Each word of `q` must be in one of a couple's texts, in either case."""

    kind: str = ""
    split: str = ""
    q: str = ""


def holds_pairs(file: Path, scope: Scope) -> bool:
    def read() -> bool:
        return any("near_miss" in row.fields for row in itertools.islice(read_rows(str(file)), 2))

    try:
        return scope.cached("holds pairs", [file], read)
    except UNREADABLE:
        return False


def read_page(file: Path, scope: Scope, page: int, wanted: PairFilter) -> PairsView:
    entries, problems = scope.cached("pairs", [file], lambda: _index(file))
    matching = [each for each in entries if wanted.kind in ("", each.kind) and wanted.split in ("", each.split)]
    if words := wanted.q.lower().split():
        found = {n for n, pairs in enumerate(couples_of(_pairs(file, [])), 1) if _has_words(pairs, words)}
        matching = [each for each in matching if each.number in found]
    pages = list(_paged(matching))
    numbers = pages[page - 1] if page <= len(pages) else []
    read = itertools.islice(couples_of(_pairs(file, [])), max(numbers, default=0))
    couples = [_couple(number, pairs, scope) for number, pairs in enumerate(read, 1) if number in numbers]
    kinds, splits = Counter(each.kind for each in entries), Counter(each.split for each in entries)
    return PairsView(scope.item(file), couples, len(matching), len(pages), dict(kinds), dict(splits), problems)


def _has_words(pairs: list[Pair], words: list[str]) -> bool:
    texts = {getattr(pair, name) for pair in pairs for name in (*_TEXTS, "id", "kind", "verdict")}
    texts |= {
        text
        for pair in pairs
        for side in (pair.supporting_from, pair.near_miss_from)
        for text in (side.repo, side.task)
    }
    whole = "\n".join(texts).lower()
    return all(word in whole for word in words)


def _index(file: Path) -> tuple[list[_Entry], list[str]]:
    problems: list[str] = []
    firsts = enumerate((pairs[0] for pairs in couples_of(_pairs(file, problems))), 1)
    return [_Entry(n, pair.kind, pair.split, len(pair.supporting + pair.near_miss)) for n, pair in firsts], problems


def _paged(entries: list[_Entry]) -> Iterator[list[int]]:
    """Group entries into pages. Whole runs make long contexts, so a page holds fewer of those."""
    page: list[int] = []
    characters = 0
    for entry in entries:
        if len(page) == _COUPLES_ON_A_PAGE or characters >= _CHARACTERS_ON_A_PAGE:
            yield page
            page, characters = [], 0
        page.append(entry.number)
        characters += entry.characters
    yield page


def _pairs(file: Path, problems: list[str]) -> Iterator[Pair]:
    try:
        for row in read_rows(str(file)):
            try:
                if row.problem:
                    raise InputError(f"{row.place} is not a pair: {row.problem}.")
                yield pair_of(row, file.parent)
            except InputError as error:
                problems.append(str(error))
    except UNREADABLE as error:
        problems.append(describe(error))


def _couple(number: int, pairs: list[Pair], scope: Scope) -> MirroredPairsView:
    first = pairs[0]
    if not isinstance(first, ImagePair):
        cleaned = [updated(pair, **{n: scope.clean(getattr(pair, n)) for n in _TEXTS}) for pair in pairs]
        return MirroredPairsView(number, cleaned)
    try:
        return MirroredPairsView(
            number, pairs, (_image(Path(first.supporting), scope), _image(Path(first.near_miss), scope))
        )
    except InputError as error:
        return MirroredPairsView(number, pairs, problem=str(error))


def _image(path: Path, scope: Scope) -> Image:
    if not scope.holds(path):
        raise InputError(f"The image {path.name} lies outside the given folders. Give its folder to `view` too.")
    return load_image(read_image_bytes(path), path.name)
