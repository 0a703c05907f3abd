"""Telling a user which setting keeps a folder from being resumed."""

from collections.abc import Iterator
from typing import Any


def first_difference(earlier: dict[str, Any], now: dict[str, Any]) -> tuple[str, Any] | None:
    """A dotted key, and its earlier value."""
    before, after = dict(_flatten(earlier)), dict(_flatten(now))
    key = next((key for key in [*after, *before] if before.get(key) != after.get(key)), None)
    return None if key is None else (key, before.get(key, "the default"))


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
