"""Length buckets, and bringing a text to one."""

import random
import re
from collections.abc import Callable, Sequence
from functools import cache

from ctxagent.agent.judge.passages import Passage, Text
from ctxagent.common.errors import InputError

BUCKETS = {f"{size}k": size * 1024 for size in (1, 2, 4, 8, 16, 32, 64, 128)}
SHORT, WHOLE = "short", "whole"
USUAL = "short,4k,8k,16k,32k,64k,128k"

_FILL = 0.9  # The rest is for the judge's instructions and reply.


def read_lengths(text: str) -> list[str]:
    names = list(dict.fromkeys(re.findall(r"[^,\s]+", text.lower())))
    if not names or set(names) - {SHORT, WHOLE, *BUCKETS}:
        raise InputError(f"--lengths takes some of {','.join([SHORT, WHOLE, *BUCKETS])}, not {text!r}.")
    return names


def bucket_of(tokens: int) -> str:
    return next((name for name, most in BUCKETS.items() if tokens <= most), ">128k")


def in_order(names: Sequence[str]) -> list[str]:
    known = [SHORT, *BUCKETS]
    return sorted(names, key=lambda name: (known.index(name) if name in known else len(known), name))


class LengthFitter:
    """Pads or thins a text to a length bucket. Passages recur, so each one's tokens are counted once."""

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = cache(count)

    def tokens(self, *texts: Text) -> int:
        return sum(self._count(passage.text) for text in texts for passage in text)

    def padded(self, text: Text, beside: Text, length: str, pool: Text, chance: random.Random) -> Text | None:
        """Put passages of `pool` at random places before the last. None if `length` is not reached."""
        room, extra = int(BUCKETS[length] * _FILL) - self.tokens(text, beside), []
        for passage in chance.sample(pool, min(len(pool), max(0, room // 8))):
            if (cost := self._count(passage.text)) <= room:
                extra.append(Passage(passage.text))
                room -= cost
        result = [*interleaved(text[:-1], extra, chance), text[-1]]
        return result if bucket_of(self.tokens(result, beside)) == length else None

    def thinned(self, text: Text, length: str, chance: random.Random) -> Text:
        """Drop random passages that are not critical, until the text fits."""
        excess, dropped = self.tokens(text) - int(BUCKETS[length] * _FILL), set()
        for index in chance.sample(range(len(text)), len(text)):
            if excess > 0 and not text[index].critical:
                dropped.add(index)
                excess -= self._count(text[index].text)
        return [passage for index, passage in enumerate(text) if index not in dropped]


def interleaved(first: Text, second: Text, chance: random.Random) -> list[Passage]:
    """Shuffle two texts together, each in its own order."""
    turns = [iter(first)] * len(first) + [iter(second)] * len(second)
    chance.shuffle(turns)
    return [next(source) for source in turns]
