"""`readings.jsonl`: each of a model's answers as it arrives, so that none is paid for twice."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ctxagent.store.errors import InputError
from ctxagent.store.judgement import Reading
from ctxagent.store.text import decode_saved_text
from ctxagent.store.trajectory import Record

CACHE_NAME = "readings.jsonl"


class _Line(Record):
    version: Literal[1] = 1
    key: str
    reading: Reading


class ReadingCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.known: dict[str, Reading] = {}
        text = decode_saved_text(path.read_bytes(), str(path)) if path.exists() else ""
        *whole, unfinished = text.split("\n")
        self._opening = "\n" * bool(unfinished)
        for line in [*whole, unfinished]:
            try:
                kept = _Line.model_validate(json.loads(line))
                self.known[kept.key] = kept.reading
            except ValidationError:
                raise InputError(f"{path} is no cache that this release reads. Choose another --out.") from None
            except ValueError:  # Blank, or cut short by a crash.
                pass

    def add(self, key: str, reading: Reading) -> None:
        self.known[key] = reading
        with self._path.open("a", encoding="ascii") as file:
            file.write(self._opening + json.dumps(_Line(key=key, reading=reading).model_dump()) + "\n")
        self._opening = ""
