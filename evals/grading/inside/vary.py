"""Changing a test's input into another of its kind. It is copied into the sandbox, and needs only Python 3.7."""

from __future__ import annotations

import datetime
import decimal
import fractions
import io
import random
import string
from typing import Any

_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
_SEQUENCES = (list, tuple, set, frozenset)


def varied(value: Any, chance: random.Random) -> Any:
    """Return a value like `value`. Flags, None and objects stay as they are, since they choose what is tested."""
    kind = type(value)
    if kind is int:
        step = chance.choice([1, 2, chance.randint(3, 9), 10, 100, chance.randint(1, abs(value) // 4 + 1)])
        return chance.choice([value + step, value + step, value - step, value * chance.choice([2, 3, 10])])
    if kind is float:
        return chance.choice([value + chance.choice([0.25, 0.5, 1, 3]), round(value * chance.uniform(0.5, 2), 3)])
    if kind in (decimal.Decimal, fractions.Fraction):
        return value + chance.randint(1, 9)
    if kind is str:
        return _text(value, chance)
    if kind is bytes:
        return _text(value.decode("latin-1"), chance).encode("latin-1")
    if kind in (io.StringIO, io.BytesIO) and value.getvalue() and not value.tell():  # Others are for output.
        return kind(varied(value.getvalue(), chance))
    if kind is datetime.timedelta:
        return datetime.timedelta(seconds=varied(int(value.total_seconds()), chance), microseconds=value.microseconds)
    if isinstance(value, datetime.date):
        hours = chance.choice([1, 24, 24 * 31, 24 * 365]) if isinstance(value, datetime.datetime) else 24
        return value + datetime.timedelta(hours=hours * chance.choice([-3, -1, 1, 2]))
    if kind is dict:
        return {key: varied(item, chance) if chance.random() < 0.7 else item for key, item in value.items()}
    if kind in _SEQUENCES:
        items = sorted(value, key=repr) if kind in (set, frozenset) else list(value)
        changed = [varied(item, chance) if chance.random() < 0.7 else item for item in items]
        if items and kind is not tuple and chance.random() < 0.3:
            changed.append(varied(chance.choice(items), chance))
        return kind(changed)
    return value


def _text(text: str, chance: random.Random) -> str:
    """Replace or add a letter or a digit. Punctuation stays, since it mostly holds the input's structure."""
    places = [place for place, letter in enumerate(text) if letter.isalnum()]
    if not places:
        return text + chance.choice([text, " ", "a"])
    place = chance.choice(places)
    alphabet = next((each for each in _ALPHABETS if text[place] in each), string.ascii_lowercase)
    return text[:place] + chance.choice(alphabet) + text[place + chance.choice([0, 1, 1]) :]
