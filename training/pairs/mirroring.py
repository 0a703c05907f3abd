"""Mirrored pairs: two pairs with the same two contexts, in which each context is the right one once.

Whatever looks at the contexts alone, be it their length, style or masks, is therefore right exactly half the time.
To keep it so, the two pairs are kept, dropped and reviewed together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctxagent.common.digests import digest_of_value
from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.common.text import printable
from ctxagent.evals.probe.question import LETTERS
from ctxagent.store.pair import Pair, Provenance

MirroredPair = list[Pair]


def cleaned(text: str) -> str:
    """Make a repository's or a run's text fit to stand in a pair."""
    return redact_secrets(printable(text))


class PairSide(NamedTuple):
    """A context, with the query and the answer that it supports."""

    query: str
    answer: str
    context: str
    origin: Provenance


def mirror(sides: Sequence[PairSide], content: object, record: type[Pair] = Pair, **shared: Any) -> MirroredPair:
    """Make a pair for each of two sides, with the `shared` fields. `content` decides their ids and positions."""
    digest = digest_of_value(content)
    return [
        record(
            id=f"{digest[:16]}-{own + 1}",
            query=sides[own].query,
            answer=sides[own].answer,
            supporting=sides[own].context,
            near_miss=sides[1 - own].context,
            supporting_from=sides[own].origin,
            near_miss_from=sides[1 - own].origin,
            position=LETTERS[(own + int(digest, 16)) % 2],
            **shared,
        )
        for own in (0, 1)
    ]
