"""Grades that training has already worked out. A group's rollouts often write the same patch, night after night."""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable

from ctxagent.common.digests import digest_of_value
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.evals.grading.grade import Grade


class GradeCache:
    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: object, grade: Callable[[], Awaitable[Grade]]) -> Grade:
        """Return the grade for `key`, which holds all that decides it. One that met a limit may be bad luck."""
        name = digest_of_value(key, 32)
        async with self._turns[name]:
            with contextlib.suppress(OSError, ValueError, TypeError):
                return Grade(*json.loads((state_dir("cache", "grades", name[:2]) / name).read_bytes()))
            graded = await grade()
            if not graded.limit:
                write_atomically(state_dir("cache", "grades", name[:2]) / name, json.dumps(graded).encode())
            return graded
