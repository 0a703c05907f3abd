"""Recognising a rename: the same replacement, made wherever its text occurs in the files that it changes."""

import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.gate.line_parts import common_length
from ctxagent.sandbox.line_diff import hunks

_TOKEN = re.compile(r"\w+|.")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|.")  # `get_oldName` has get, _, old and Name.
_SHORTEST, _LONGEST = 3, 200
_LINES_SAMPLED, _MOST_AT_ONCE = 4, 8
_KEYWORDS = {
    *keyword.kwlist,
    *re.findall(
        r"\w+",
        "true false null nil undefined this self new delete throw catch switch case default do let var const static "
        "public private protected function func fn void mut pub unsafe match loop goto defer go typeof instanceof",
    ),
}


@dataclass(frozen=True)
class Replacement:
    """With `whole_words`, it leaves `old` alone inside a longer name."""

    old: str
    new: str
    whole_words: bool

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        start = r"(?<!\w)" if self.whole_words and re.match(r"\w", self.old) else ""
        end = r"(?!\w)" if self.whole_words and re.match(r"\w", self.old[-1]) else ""
        return re.compile(start + re.escape(self.old) + end)

    def count(self, line: str) -> int:
        return len(self._pattern.findall(line)) if self.old in line else 0

    def apply(self, line: str) -> str:
        return self._pattern.sub(lambda _: self.new, line)


def is_rename(
    pairs: Sequence[tuple[str, str]], untouched: Sequence[str], was_seen: Callable[[Replacement], bool]
) -> bool:
    """Whether a few replacements turn the first line of each pair into the second, and apply to no `untouched` line.

    Each must be one for which `was_seen` holds.
    """
    pending = sorted(set(pairs), key=lambda pair: (len(pair[0]), pair))
    distinct, others = list(pending), "\n".join(set(untouched))

    def is_uniform(replacement: Replacement) -> bool:
        if not was_seen(replacement) or replacement.count(others):
            return False
        return all(new.count(replacement.new) >= replacement.count(old) for old, new in distinct)

    chosen: list[Replacement] = []
    while pending and len(chosen) < _MOST_AT_ONCE:
        candidates = dict.fromkeys(each for pair in pending[:_LINES_SAMPLED] for each in _candidates(*pair))
        left = {}
        for each in (each for each in candidates if each not in chosen and is_uniform(each)):
            left[each] = [pair for pair in pending if not _explained(*pair, [*chosen, each])]
            if not left[each]:
                return True
        if not left:
            return False
        # Where every line has two renames, the first explains no line by itself. The shortest is then the surest.
        best = min(left, key=lambda each: (len(left[each]), len(each.old)))
        chosen.append(best)
        pending = left[best]
    return not pending


def replaced_text(old: str, new: str) -> str | None:
    """Return the name that a line's change most likely replaces."""
    names = (each.old for each in _candidates(old, new) if each.whole_words and each.count(old))
    return min(names, key=len, default=None)


def _explained(old: str, new: str, replacements: list[Replacement]) -> bool:
    """One replacement may be two of the candidates, so a line need not take them all."""
    results = {old}
    for replacement in replacements:
        results |= {replacement.apply(line) for line in results if replacement.old in line}
    return new in results


def _candidates(old: str, new: str) -> Iterator[Replacement]:
    """Yield each difference between two lines, alone and with the text around it, as whole words and as parts."""
    for splitter in (_TOKEN, _PIECE):
        before, after = splitter.findall(old), splitter.findall(new)
        head = common_length(before, after)
        tail = common_length(before[head:][::-1], after[head:][::-1])
        places = [(range(head, len(before) - tail), range(head, len(after) - tail))]
        places += [(hunk.old, hunk.new) for hunk in hunks(before[: head + 100], after[: head + 100])[:6]]
        for removed, added in dict.fromkeys(places):
            gone, come = "".join(before[removed.start : removed.stop]), "".join(after[added.start : added.stop])
            # `a - b` to `a + b`, or `return` to `yield`, changes the logic and renames nothing.
            if max(len(gone), len(come)) > _LONGEST or _KEYWORDS.issuperset(_words(gone) ^ _words(come)):
                continue
            for left, right in ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (2, 2), (4, 0), (0, 4)):
                start = "".join(before[max(0, removed.start - left) : removed.start])
                end = "".join(before[removed.stop : removed.stop + right])
                if len((text := start + gone + end).strip()) >= _SHORTEST and not _KEYWORDS.issuperset(_words(text)):
                    yield from (Replacement(text, start + come + end, whole) for whole in (True, False))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
