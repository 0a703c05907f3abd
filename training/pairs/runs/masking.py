"""Taking the words of issues and fixes out of a context, so that matching strings does not answer the question."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, count

from ctxagent.training.pairs.fix import Fix

PATCH_MASKED = "<PATCH_MASKED>"
ISSUE_MASKED = "<ISSUE_MASKED>"
MASKS = (PATCH_MASKED, ISSUE_MASKED)

ISSUE_WORDS = 6
PATCH_WORDS = 4
# Shorter lines than these, spacing aside, turn up inside others by chance.
SHORTEST_ISSUE_LINE = 16
SHORTEST_PATCH_LINE = 10

Phrase = tuple[bytes, ...]

_WORD = re.compile(r"[A-Za-z0-9_\x80-\U0010ffff]+")
_WORD_BYTES = bytes(byte if byte == 10 or _WORD.match(chr(byte)) else 32 for byte in range(256)).lower()
# What `cat -n`, `grep -n`, an editor or pytest puts before a line of code.
_PREFIX = re.compile(r"(?:(?=[\w/-]*+\.)[\w./-]{1,200}\.\w+[:-])?\s*(?:\d+(?:[:-]|\s)|>)?")
_KEYWORDS_ALONE = re.compile(r"\W*(?:(?:else|try|finally|except|pass|return|break|continue|raise|end)\W*)?")
_INLINE_CODE = re.compile(r"`([^`]{4,})`")


class Mask:
    """Hides the issues and fixes of both sides. It is applied to both, so that masks do not mark the answer.

    A line of a fix goes whole. Of an issue, only the words that are quoted go.
    """

    def __init__(self, issues: Iterable[str], fixes: Sequence[Fix], coined: Iterable[str] = ()) -> None:
        # Moved lines go too, as they match the answer. But if a fix only moves lines, their order is all its evidence.
        added = [line for fix in fixes if fix.new_lines() for line in fix.lines("+")]
        added = [line for line in added if not _KEYWORDS_ALONE.fullmatch(line)]
        self._added = {squeezed(line) for line in added}
        self._patch_strings = {line for line in self._added if len(line) >= SHORTEST_PATCH_LINE} | set(coined)
        self._patch_phrases: set[Phrase] = set()
        for fix in fixes:
            self._patch_phrases |= phrases("\n".join(fix.lines("+")), PATCH_WORDS)
        old = [line for fix in fixes for line in fix.lines("- ")]
        self._patch_phrases -= phrases("\n".join(old), PATCH_WORDS)
        # The faulty line is the evidence, even where the mended one is part of it.
        self._faulty = {squeezed(line) for fix in fixes for line in fix.lines("-")} - self._added
        self._changes = [(squeezed("\n".join(f.lines("+"))), squeezed("\n".join(f.lines("- ")))) for f in fixes]
        self._issue_phrases: set[Phrase] = set()
        self._issue_strings: set[str] = set()
        for issue in issues:
            self._issue_phrases |= phrases(issue, ISSUE_WORDS)
            lines = zip(issue.split("\n"), _words(issue), strict=True)
            few_words = [squeezed(line.strip(" \t#>*-")) for line, words in lines if 1 < len(words) < ISSUE_WORDS]
            self._issue_strings |= {line for line in few_words if len(line) >= SHORTEST_ISSUE_LINE}

    def apply(self, lines: Sequence[str]) -> list[str]:
        """Mask `lines`, and return one line for each that is given."""
        masked, text = list(lines), "\n".join(lines)
        tight, words = squeezed(text), _words(text)
        for number, places in _quoted(words, self._issue_phrases, ISSUE_WORDS).items():
            masked[number] = _without_words(masked[number], places)
        for number in _lines_holding(tight, self._issue_strings):
            masked[number] = ISSUE_MASKED
        suspects = {*_lines_holding(tight, self._patch_strings), *_quoted(words, self._patch_phrases, PATCH_WORDS)}
        short = tuple(line for line in self._added if len(line) < SHORTEST_PATCH_LINE)
        for number, (line, tight_line) in enumerate(zip(lines, tight.split("\n"), strict=False)):
            if number in suspects:
                is_leak = code_in(line) not in self._faulty
            else:
                is_leak = (tight_line.endswith(short) and code_in(line) in self._added) or self._quotes_new_code(line)
            if is_leak:
                masked[number] = PATCH_MASKED
        return masked

    def _quotes_new_code(self, line: str) -> bool:
        """An expression between backticks, such as `i + 1`, that only a fix holds."""
        if "`" not in line:
            return False
        quoted = [squeezed(code) for code in _INLINE_CODE.findall(line) if not _WORD.fullmatch(code)]
        return any(code in new and code not in old for code in quoted for new, old in self._changes)


def squeezed(text: str) -> str:
    """Drop the spacing, quotes and backslashes that change as code passes through a shell. Line ends stay."""
    for ignored in " \t\r\\'\"`":  # Faster than `translate`.
        text = text.replace(ignored, "")
    return text


def code_in(line: str) -> str:
    """A line of output as it stands in its file, squeezed."""
    return squeezed(_PREFIX.sub("", line, count=1))


def phrases(text: str, length: int) -> set[Phrase]:
    """Each run of so many words, whatever their case and whatever stands between them."""
    return set(_runs(list(chain.from_iterable(_words(text))), length))


def _words(text: str) -> list[list[bytes]]:
    """Split each line into words. A table on bytes is several times faster than a regular expression."""
    return [line.split() for line in text.encode(errors="surrogatepass").translate(_WORD_BYTES).split(b"\n")]


def _runs(words: list[bytes], length: int) -> Iterator[Phrase]:
    return zip(*(words[start:] for start in range(length)), strict=False)


def _quoted(words: list[list[bytes]], wanted: set[Phrase], length: int) -> dict[int, set[int]]:
    """For each line, the places of its words that lie in a wanted phrase. A phrase may run over line ends."""
    starts = [0, *accumulate(map(len, words))]
    found = compress(count(), map(wanted.__contains__, _runs(list(chain.from_iterable(words)), length)))
    places: dict[int, set[int]] = {}
    for index in {start + offset for start in found for offset in range(length)}:
        line = bisect_right(starts, index) - 1
        places.setdefault(line, set()).add(index - starts[line])
    return places


def _lines_holding(text: str, strings: Iterable[str]) -> set[int]:
    offsets = []
    for string in strings:
        offset = text.find(string)
        while offset >= 0:
            offsets.append(offset)
            offset = text.find(string, offset + len(string))
    ends = list(accumulate(len(line) + 1 for line in text.split("\n"))) if offsets else []
    return {bisect_right(ends, offset) for offset in offsets}


def _without_words(line: str, places: set[int]) -> str:
    words = list(_WORD.finditer(line))
    start, end = words[min(places)].start(), words[max(places)].end()
    if len(words) - len(places) < 2 and not line.startswith("$ "):
        return ISSUE_MASKED
    # A long path is no quotation, though a traceback in the issue names it too.
    is_path = "/" in line[start:end] and " " not in line[start:end]
    return line if is_path else line[:start] + ISSUE_MASKED + line[end:]
