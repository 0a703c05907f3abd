"""Adding to and removing from a JSON text in place, so that the rest keeps its layout and its comments."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

Keys = Sequence[str | int]

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    """Where an item of a list or an object lies. In an object, `start` is the start of its key."""

    key: str | int
    start: int
    value_start: int
    end: int


def without_comments(text: str) -> str:
    """Put spaces in the place of comments, so that everything else stays where it is."""
    return _STRING_OR_COMMENT.sub(lambda found: re.sub(".", " ", found[0]) if found[0][0] == "/" else found[0], text)


def appended(text: str, keys: Keys, value: object, name: str | None = None) -> str:
    """Add `value` to the end of the list that `keys` lead to, or under `name` to that object."""
    opening, members, closing = _container(without_comments(text), keys)
    unit = first[0] if (first := re.search(r'(?m)^[ \t]+(?=")', text)) else "  "
    outer = "\n" + unit * len(keys)
    item = ("" if name is None else f"{json.dumps(name)}: ") + json.dumps(value, indent=unit)
    item = f"\n{item}".replace("\n", outer + unit)
    end = len(text[:closing].rstrip())
    if not members:
        return text[:end] + item + (outer if end == opening + 1 == closing else "") + text[end:]
    return f"{text[: members[-1].end]},{text[members[-1].end : end]}{item}{text[end:]}"


def removed(text: str, keys: Keys) -> str:
    """Take out the value that `keys` lead to. This undoes `appended`."""
    bare = without_comments(text)
    opening, members, closing = _container(bare, keys[:-1])
    member = _named(members, keys[-1])
    start = len(text[: member.start].rstrip())
    if bare[start - 1] != text[start - 1] and "\n" not in re.split(r"[^\s,]", text[member.end :], maxsplit=1)[0]:
        start = member.start  # What follows would become part of the comment above.
    if len(members) == 1:
        inside = text[opening + 1 : start] + text[member.end : closing]
        return text[: opening + 1] + (inside if inside.strip() else "") + text[closing:]
    if member == members[-1]:
        comma = bare.rindex(",", 0, member.start)
        return text[:comma] + text[comma + 1 : start] + text[member.end :]
    comma = bare.index(",", member.end)
    return text[:start] + text[member.end : comma] + text[comma + 1 :]


def _container(bare: str, keys: Keys) -> tuple[int, list[_Member], int]:
    """The opening bracket, the members and the closing bracket of the list or object that `keys` lead to."""
    opening = _next_value(bare, 0)
    for key in keys:
        opening = _named(_members(bare, opening), key).value_start
    return opening, _members(bare, opening), _DECODER.raw_decode(bare, opening)[1] - 1


def _members(bare: str, opening: int) -> list[_Member]:
    members: list[_Member] = []
    start = _next_value(bare, opening + 1)
    while bare[start] not in "]}":
        key, after_key = _DECODER.raw_decode(bare, start) if bare[opening] == "{" else (len(members), start)
        value_start = _next_value(bare, after_key)
        members.append(_Member(key, start, value_start, _DECODER.raw_decode(bare, value_start)[1]))
        start = _next_value(bare, members[-1].end)
    return members


def _named(members: list[_Member], key: str | int) -> _Member:
    """Of two members with one name, readers of JSON take the last."""
    return next(member for member in reversed(members) if member.key == key)


def _next_value(bare: str, start: int) -> int:
    skipped = _BETWEEN_VALUES.match(bare, start)
    return skipped.end() if skipped else start
