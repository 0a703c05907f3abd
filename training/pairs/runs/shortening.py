"""The one rule by which every context is shortened: keep the lines that matter most, in their order.

The rule knows the code that either side's fix changes, and not which side is the answer.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ctxagent.common.text import shortened
from ctxagent.common.tokens import estimate_tokens
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.masking import MASKS, code_in, squeezed
from ctxagent.training.pairs.runs.transcript import TranscriptPart
from ctxagent.training.pairs.tokens import TokenCounter

GAP = "..."
LONGEST_LINE = 400

# Lower ranks are kept first.
_REMOVED, _UNCHANGED, _FAILURE, _PROSE, _COMMAND, _OTHER, _REPEATED = 0.0, 2.0, 2.5, 3.0, 3.5, 4.0, 20.0
_RANK_A_LINE_AWAY = 0.5
_SHORTEST_LANDMARK = 10

_FAILURE_WORDS = re.compile(r"Error\b|Exception\b|FAIL|^E  |\b[Ee]xpected\b")
_ASSERTION = re.compile(r"\bassert")


def landmarks(fixes: Sequence[Fix]) -> dict[str, float]:
    """The code at and around the changes, as it stood before them, with the rank of a line that shows it."""
    ranks = {squeezed(line): _UNCHANGED for fix in fixes for line in fix.lines(" ") if _is_distinctive(line)}
    return ranks | {squeezed(line): _REMOVED for fix in fixes for line in fix.lines("-") if re.search(r"\w\W+\w", line)}


def shorten(
    passages: Sequence[TranscriptPart], tokens: int, marks: dict[str, float], count: TokenCounter = estimate_tokens
) -> str:
    """Shorten to at most `tokens`, with GAP where lines are left out. `marks` come from `landmarks`."""
    lines = [line for passage in passages for line in passage.lines]
    whole = "\n".join(lines)
    size = count(whole)
    return whole if size <= tokens else _best(lines, _ranks(passages, marks), tokens, count, len(whole) / size)


def shorten_issue(issue: str, tokens: int, count: TokenCounter = estimate_tokens) -> str:
    """Shorten an issue: keep the title and what went wrong, then the rest from the top. Repeated lines go."""
    size = count(issue)
    if size <= tokens:
        return issue
    distinct = {line.strip(): line.rstrip() for line in issue.split("\n")}
    lines = [line for text, line in distinct.items() if text and not text.startswith("```")]
    ranks = [float(number) for number in range(len(lines))]
    for rank, words in ((0.6, _ASSERTION), (0.3, _FAILURE_WORDS)):
        for number in [number for number, line in enumerate(lines) if words.search(line)][:2]:
            ranks[number] = min(ranks[number], rank)
    return _best(lines, ranks, tokens, count, len(issue) / size)


def _is_distinctive(line: str) -> bool:
    return len(squeezed(line)) >= _SHORTEST_LANDMARK


def _ranks(passages: Sequence[TranscriptPart], marks: dict[str, float]) -> list[float]:
    ranks: list[float] = []
    seen: set[str] = set()
    command = None
    for kind, lines in passages:
        codes = [code_in(line) for line in lines] if kind == "output" else lines
        if kind == "output":
            own = _output_ranks(lines, codes, marks)
        elif kind == "prose":
            own = [(_PROSE if "`" in line else _OTHER + 1) + number / 8 for number, line in enumerate(lines)]
        else:
            own, command = [_COMMAND + math.log2(number + 1) / 2 for number in range(len(lines))], len(ranks)
        is_repeat = lines[0] in MASKS
        for number, code in enumerate(codes):
            # A bracket or a mask goes with the line before it.
            if len(code) >= _SHORTEST_LANDMARK and code not in MASKS:
                is_repeat = code in seen
            if is_repeat:
                own[number] += _REPEATED
        seen.update(codes)
        if kind == "output" and command is not None:  # Output is hard to read without its command.
            ranks[command] = min(ranks[command], min(own) + 1)
        ranks += own
    return ranks


def _output_ranks(lines: list[str], codes: list[str], marks: dict[str, float]) -> list[float]:
    """Rank lines by their distance from a landmark or, failing that, from either end."""
    last = len(lines) - 1
    ranks = [
        marks.get(code, _FAILURE if _FAILURE_WORDS.search(line[:60]) and min(n, last - n) < 6 else math.inf)
        for n, (line, code) in enumerate(zip(lines, codes, strict=True))
    ]
    for number in range(last):
        ranks[number + 1] = min(ranks[number + 1], ranks[number] + _RANK_A_LINE_AWAY)
    for number in range(last, 0, -1):
        ranks[number - 1] = min(ranks[number - 1], ranks[number] + _RANK_A_LINE_AWAY)
    return [min(rank, _OTHER + math.log2(min(n, last - n) + 1)) for n, rank in enumerate(ranks)]


def _best(lines: list[str], ranks: list[float], tokens: int, count: TokenCounter, characters_a_token: float) -> str:
    """The longest run of the best lines that fits. It starts from a guess, since counting is the slow part."""
    lines = [shortened(line, min(LONGEST_LINE, max(2 * tokens, 2))) for line in lines]
    order = sorted(range(len(lines)), key=ranks.__getitem__)
    sizes = list(accumulate(len(lines[number]) + 1 for number in order))
    fits, too_many, best = 0, len(lines) + 1, ""
    kept = bisect_right(sizes, tokens * characters_a_token)
    while too_many - fits > 1:
        kept = min(max(kept, fits + 1), too_many - 1)
        text = _with_gaps(lines, sorted(order[:kept]))
        size = count(text)
        if size > tokens:
            too_many = kept
        elif size >= 0.98 * tokens:
            return text
        else:
            fits, best = kept, text
        kept = bisect_right(sizes, sizes[kept - 1] * 0.99 * tokens / max(size, 1))
    return best


def _with_gaps(lines: list[str], kept: list[int]) -> str:
    parts: list[str] = []
    for before, number in zip([None, *kept], kept, strict=False):
        parts += [lines[number]] if before in (None, number - 1) else [GAP, lines[number]]
    return "\n".join(parts)
