"""Damaging valid input a little, which reaches much deeper into a reader than random input does."""

import copy

from hypothesis import strategies as st

ODD_VALUES = [None, True, 0, -1, 10**30, 1e999, "", "\ud800", "\0", "[" * 2000, [], [None], [[]], {}, {"": {}}, ["x"]]
_REMOVED = object()


def places(value, path=()):
    """The path to everything inside a JSON value."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


@st.composite
def damaged_json(draw, value):
    """One or two values, at any depth, are removed or replaced."""
    value = copy.deepcopy(value)
    for _ in range(draw(st.integers(1, 2))):
        *way, last = draw(st.sampled_from(list(places(value)) or [(None,)]))
        holder = value
        for key in way:
            holder = holder[key]
        if last is not None:
            holder[last] = copy.deepcopy(odd := draw(st.sampled_from([*ODD_VALUES, _REMOVED])))
            if odd is _REMOVED:
                del holder[last]
    return value


@st.composite
def damaged_text(draw, text, pieces):
    """Up to three stretches are cut out, or replaced by one of `pieces`."""
    for _ in range(draw(st.integers(1, 3))):
        start, length = draw(st.integers(0, len(text))), draw(st.sampled_from([0, 1, 5, 40]))
        text = text[:start] + draw(st.sampled_from(["", *pieces])) + text[start + length :]
    return text
