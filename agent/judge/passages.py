"""Long text in pieces, and making it fit."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Passage(NamedTuple):
    """A piece of text with its own line ends. A `critical` one is needed to judge the answer."""

    text: str
    critical: bool = False


Text = Sequence[Passage]


def whole(text: str) -> Text:
    return [Passage(text, critical=True)]


def joined(text: Text) -> str:
    return "".join(passage.text for passage in text)


def critical(text: Text) -> Text:
    return [passage for passage in text if passage.critical]


def size(text: Text) -> int:
    return sum(len(passage.text) for passage in text)


def fitted(texts: Sequence[Text], budget: int) -> list[str]:
    """Cut texts to `budget` characters in all. The longest give way first, and each gap is marked."""
    return [_within(text, room) for text, room in zip(texts, _shares([*map(size, texts)], budget), strict=True)]


def _shares(sizes: list[int], budget: int) -> list[int]:
    shares = list(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], budget // (len(sizes) - served))
        budget -= shares[index]
    return shares


def _within(text: Text, room: int) -> str:
    """Cut the middle out of a text, as in the LongRM paper. Critical passages are cut last."""
    kept = _shares([len(passage.text) if passage.critical else 0 for passage in text], room)
    room -= sum(kept)
    for index in sorted(range(len(text)), key=lambda index: min(index, len(text) - 1 - index)):
        if not text[index].critical:
            kept[index] = min(len(text[index].text), room)
            room -= kept[index]
    pieces, missing = [], 0
    for (body, _), count in zip(text, kept, strict=True):
        head = count if count == len(body) else (count + 1) // 2
        for piece, lost in ((body[:head], len(body) - count), (body[len(body) - count + head :], 0)):
            if piece:
                pieces += [_gap(missing), piece]
                missing = 0
            missing += lost
    return "".join([*pieces, _gap(missing)])


def _gap(missing: int) -> str:
    return f"\n(... {missing} characters were cut here to fit ...)\n" if missing else ""


def spans_of(text: Text) -> list[tuple[int, int]]:
    """Find where the critical passages lie in the joined text."""
    ends = itertools.accumulate(len(passage.text) for passage in text)
    return [(end - len(passage.text), end) for passage, end in zip(text, ends, strict=True) if passage.critical]


def from_spans(text: str, spans: Sequence[tuple[int, int]]) -> Text:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    pieces = (Passage(text[start:end], index % 2 == 1) for index, (start, end) in enumerate(itertools.pairwise(edges)))
    return [passage for passage in pieces if passage.text]
