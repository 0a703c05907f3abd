"""Finding a quote in output. Indentation, blank lines and line-number prefixes are forgiven; nothing else is."""

from collections.abc import Iterator

from ctxagent.agent.gate.ledger import bare
from ctxagent.agent.gate.shown import LINE_NUMBER, PATH_AND_NUMBER, ShownLine, is_numbered_blank

SHORTEST_QUOTE = 8

Match = list[tuple[int, str]]
"""For each line of the quote: the index of the shown line that it is in, and the text that was found there."""


def find_quote(quote: str, lines: list[ShownLine]) -> Iterator[Match]:
    wanted = [_readings(bare(line)) for line in quote.split("\n") if bare(line) and not is_numbered_blank(line)]
    if not wanted:
        return
    for start in range(len(lines) - len(wanted) + 1):
        match: Match = []
        for offset, readings in enumerate(wanted):
            line = lines[start + offset]
            text = _found_in(line, readings, first=offset == 0, last=offset == len(wanted) - 1)
            if text is None:
                break
            match.append((start + offset, text))
        else:
            whole = all(text in lines[index].readings for index, text in match)
            if whole or sum(len("".join(text.split())) for _, text in match) >= SHORTEST_QUOTE:
                yield match


def _readings(text: str) -> list[str]:
    prefixed = (pattern.fullmatch(text) for pattern in (LINE_NUMBER, PATH_AND_NUMBER) if len(text) <= 2000)
    return [text, *(bare(found["text"]) for found in prefixed if found and bare(found["text"]))]


def _found_in(line: ShownLine, readings: list[str], *, first: bool, last: bool) -> str | None:
    """Only the quote's first line may start inside a shown line, and only its last may end inside one."""
    number, _, rest = readings[0].partition(" ")
    if rest and number in map(str, line.numbers):  # The tab after the number, retyped as a space.
        readings = [*readings, rest.strip()]
    for text in readings:
        for shown in line.readings:
            if text == shown or (first and shown.endswith(text)) or (last and shown.startswith(text)):
                return text
            if first and last and text in shown:
                return text
    return None
