"""Ways to simplify a request that a server has refused. One that gets it accepted is kept for later requests."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxagent.models.streams import Json


class Concession(NamedTuple):
    """`change` says in words what `apply` does. With a `hint`, it is tried only if the server's words match that."""

    change: str
    apply: Callable[[Json], Json]
    hint: str | None = None


def without(field: str, *others: str, hint: str = "") -> Concession:
    """Leave out a field if the server names it, and with it the `others`."""

    def apply(body: Json) -> Json:
        return {name: value for name, value in body.items() if name not in (field, *others)} if field in body else body

    return Concession(f"`{field}` is left out", apply, hint or rf"\b{field}\b")


def next_concession(offered: Iterable[Concession], body: Json, said: str) -> Concession | None:
    """Choose one that changes the request, so that no refused request is ever sent again."""
    fitting = [each for each in offered if each.hint is None or re.search(each.hint, said, re.IGNORECASE)]
    return next((each for each in sorted(fitting, key=lambda each: not each.hint) if each.apply(body) != body), None)
