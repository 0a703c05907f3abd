"""What every kind of near neighbour makes, a twin, and how it becomes a mirrored pair of a given length."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ctxagent.evals.probe.question import ask
from ctxagent.store.pair import Pair, Provenance, Split
from ctxagent.training.pairs.mirroring import MirroredPair, PairSide, cleaned, mirror
from ctxagent.training.pairs.runs.shortening import GAP
from ctxagent.training.pairs.tokens import TokenCounter

_MOST_MISFITS = 20


@dataclass(frozen=True)
class TwinOrigin:
    provenance: Provenance
    split: Split
    evaluation: bool = False


@dataclass(frozen=True)
class Twin:
    """A text with one line in two versions, and a question that each version answers in its own way.

    `lines[decisive]` is either of `versions`, and each makes its own one of `answers` true. `needed` are the other
    lines without which the question cannot be answered.
    """

    origin: TwinOrigin
    lines: Sequence[str]
    decisive: int
    versions: tuple[str, str]
    query: str
    answers: tuple[str, str]
    needed: Sequence[int] = ()


def fit_twin(
    kind: str, twin: Twin, tokens: int, count: TokenCounter, padding: Iterable[str] = (), depth: float = 0
) -> MirroredPair:
    """Make a mirrored pair of at most `tokens`. It is empty if the needed lines do not fit.

    The `padding` that fits is added, with the share `depth` of it before the text.
    """
    needed = {twin.decisive, *twin.needed}
    optional = [number for number, line in enumerate(twin.lines) if line.strip() and number not in needed]
    optional.sort(key=lambda number: min(abs(number - other) for other in needed))

    def build(lines: int, pads: Sequence[str] = ()) -> MirroredPair:
        before = round(depth * len(pads))
        shown = sorted([*needed, *optional[:lines]])
        texts = (cleaned(_excerpt(twin, shown, version)) for version in twin.versions)
        return _pairs(kind, twin, ["\n\n".join([*pads[:before], text, *pads[before:]]) for text in texts])

    def size(pairs: MirroredPair) -> int:
        return max(count(ask(pair, "A").text) for pair in pairs)

    if size(bare := build(0)) > tokens or not _differ_in_one_line(bare[0]):
        return []
    lines = bisect_right(range(len(optional) + 1), tokens, key=lambda kept: size(build(kept))) - 1
    pads = _fill(padding, (tokens - size(build(lines))) // 2, count)
    while size(pairs := build(lines, pads)) > tokens:  # Parts may take more tokens when joined than apart.
        pads = pads[:-1]
    return pairs if _differ_in_one_line(pairs[0]) else []


def _excerpt(twin: Twin, shown: list[int], version: str) -> str:
    parts = []
    for earlier, number in zip([shown[0], *shown], shown, strict=False):
        if any(line.strip() for line in twin.lines[earlier + 1 : number]):
            parts.append(GAP)
        parts.append((version if number == twin.decisive else twin.lines[number]).rstrip())
    return "\n".join(parts)


def _fill(padding: Iterable[str], room: int, count: TokenCounter) -> list[str]:
    pads: list[str] = []
    misfits = 0
    for text in map(cleaned, padding):
        if (cost := count(f"{text}\n\n")) <= room:
            pads.append(text)
            room -= cost
        elif (misfits := misfits + 1) > _MOST_MISFITS:
            break
    return pads


def _pairs(kind: str, twin: Twin, contexts: list[str]) -> MirroredPair:
    query, answers = cleaned(twin.query), list(map(cleaned, twin.answers))
    origin = twin.origin
    sides = [PairSide(query, answers[own], contexts[own], origin.provenance) for own in (0, 1)]
    return mirror(sides, (query, answers, contexts), kind=kind, split=origin.split, evaluation=origin.evaluation)


def _differ_in_one_line(pair: Pair) -> bool:
    """Whether the contexts still differ in one line. Redaction may have taken the difference away."""
    first, second = pair.supporting.split("\n"), pair.near_miss.split("\n")
    return len(first) == len(second) and sum(a != b for a, b in zip(first, second, strict=True)) == 1
