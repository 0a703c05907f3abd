"""The pairs of a probe, each as the questions that it is asked by."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.text import encodable
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.question import LETTERS, Message, Question, ask, parts_of
from ctxagent.store.images import file_digest
from ctxagent.store.pair import Pair

RELEASED = "released"
# One estimate for all models, so that a length holds the same pairs in every column.
CHARACTERS_PER_TOKEN = 3.5


@dataclass(frozen=True)
class ProbeItem:
    """A pair in both orders, or a released row in its one order."""

    id: str
    kind: str
    questions: tuple[Question, ...]

    @property
    def tokens(self) -> int:
        return estimated_tokens(self.questions[0].text)


def estimated_tokens(message: Message) -> int:
    """Of the text alone: what an image takes differs tenfold between models."""
    return round(sum(len(part) for part in parts_of(message) if isinstance(part, str)) / CHARACTERS_PER_TOKEN)


def message_digest(message: Message) -> str:
    """Digest a message. An image counts by its bytes, so answers outlive a move of its folder."""
    text = "\0".join(file_digest(part) if isinstance(part, Path) else part for part in parts_of(message))
    return digest(text.encode(errors="surrogatepass"), 24)


def read_items(sources: Sequence[str], split: str | None, limit: int | None) -> list[ProbeItem]:
    """Read the pairs to ask. One that comes twice is asked once, or it would narrow the intervals unduly."""
    items: dict[str, ProbeItem] = {}
    splits = set()
    for row in (row for source in sources for row in read_pairs(source)):
        splits.add(own := row.split if isinstance(row, Pair) else "no split")
        if split in (None, own):
            item = _item(row)
            items.setdefault(message_digest(item.questions[0].message), item)
        if len(items) == limit:
            break
    if not items and splits:
        raise InputError(f"No pair is in the split `{split}`. They are in: {', '.join(sorted(splits))}. Check --split.")
    if not items:
        raise InputError(f"There is no pair in {', '.join(sources)}. Make some with `ctxagent pairs probe-set`.")
    return list(items.values())


def _item(row: Pair | Question) -> ProbeItem:
    asked = [ask(row, letter) for letter in LETTERS] if isinstance(row, Pair) else [row]
    questions = tuple(Question(_encodable(message), correct) for message, correct in asked)
    if isinstance(row, Pair):
        return ProbeItem(encodable(row.id), encodable(row.kind), questions)
    return ProbeItem(message_digest(row.message), RELEASED, questions)


def _encodable(message: Message) -> Message:
    if isinstance(message, str):
        return encodable(message)
    return tuple(encodable(part) if isinstance(part, str) else part for part in message)
