"""Naming the characters in which two texts differ, where a reader could not see the difference."""

import difflib
import re
import unicodedata

_GAP = "[^A-Za-z0-9]"
_LONGEST = 2000
_NAMED = 3


def same_words(wanted: str, text: str) -> str | None:
    """Find the stretch of `text` that has the ASCII letters and digits of `wanted`, whatever lies between them."""
    first, *others = re.split(r"([A-Za-z0-9]+)", wanted[:_LONGEST])
    if not others:
        return None
    words = f"{_GAP}{{0,80}}".join(others[::2])
    found = re.search(words, text)
    return found and text[max(0, found.start() - len(first)) : found.end() + len(others[-1])]


def unseen_differences(wanted: str, actual: str) -> str:
    """Write a sentence on the odd characters that set `actual` apart from `wanted`. It is empty if there are none."""
    wanted, actual = (text[:_LONGEST].replace("\r\n", "\n") for text in (wanted, actual))
    clauses: dict[str, None] = {}
    for tag, i1, i2, j1, j2 in difflib.SequenceMatcher(None, wanted, actual, autojunk=False).get_opcodes():
        sent, there = wanted[i1:i2], actual[j1:j2]
        if tag != "equal" and any(map(_is_odd, sent + there)):
            clauses[f"{_named(there)} where you wrote {_named(sent)}"] = None
    return f" It has {', and '.join(list(clauses)[:_NAMED])}." if clauses else ""


def _is_odd(character: str) -> bool:
    return character != "\n" and not (character.isascii() and character.isprintable())


def _named(text: str) -> str:
    characters = list(dict.fromkeys(list(filter(_is_odd, text)) or text))[:2]
    return " and ".join(map(_name, characters)) or "nothing"


def _name(character: str) -> str:
    name = {"\t": "TAB", "\r": "CARRIAGE RETURN", "\n": "LINE FEED"}.get(character) or unicodedata.name(character, "")
    return f"U+{ord(character):04X} {name}".rstrip()
