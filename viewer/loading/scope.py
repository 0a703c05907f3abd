"""What may be shown: the files under the given paths, less their secrets."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store.records import R
from ctxagent.store.redacted_runs import why_withheld
from ctxagent.viewer.records import Link

T = TypeVar("T")

UNREADABLE = (InputError, OSError, RecursionError)


class Scope:
    """The paths that may be read, the redactor for their text, and a cache of what was read."""

    def __init__(self, roots: Sequence[Path], secrets: Sequence[str] = ()) -> None:
        self._roots = {os.path.realpath(root) for root in roots}
        self._named_roots = set(self._roots) if len(roots) > 1 else set()
        self._names = distinct_names(list(self._roots))
        self._redactor = Redactor(secrets)
        self._read: dict[tuple[str, Path], tuple[object, object]] = {}

    def add(self, roots: Sequence[Path]) -> None:
        self._roots.update(map(os.path.realpath, roots))
        self._names = distinct_names(list(self._roots))

    def holds(self, path: Path) -> bool:
        """Whether `path` lies under the given paths. A link that leads out of them does not."""
        return self._root_of(os.path.realpath(path)) is not None

    def has_file(self, path: Path) -> bool:
        return os.path.isfile(path) and self.holds(path)

    def item(self, path: Path, row: int | None = None) -> Link:
        """Name `path` relative to the given folder that holds it, with that folder's name if there are several."""
        root = self._root_of(str(path)) or str(path)
        outer, inner = self._names.get(root, path.name), str(path).removeprefix(root).lstrip("/")
        key = digest(os.fsencode(f"{path}\0{row}"), 16)
        return Link(key, f"{outer}/{inner}" if inner and root in self._named_roots else inner or outer)

    def clean(self, text: str) -> str:
        return self._redactor.for_publishing(text)

    def clean_record(self, record: R) -> R:
        return record.model_validate(self.clean_json(record.model_dump()))

    def clean_json(self, value: Any) -> Any:
        return self._redactor.json_for_publishing(value)

    def why_withheld(self, patch: bytes) -> str | None:
        return why_withheld(patch, self._redactor)

    def cached(self, purpose: str, files: Sequence[Path], read: Callable[[], T]) -> T:
        """Return what `read` gives, calling it again only once one of `files` has changed."""
        state = list(map(_stamp, files))
        known = self._read.get((purpose, files[0]))
        if not known or known[0] != state:
            known = self._read[purpose, files[0]] = state, read()
        return cast(T, known[1])

    def _root_of(self, path: str) -> str | None:
        return next((place for place in _places_above(path) if place in self._roots), None)


def distinct_names(paths: Sequence[str]) -> dict[str, str]:
    """Name each path by as few of its last parts as tell it from the others, as in `gate-on/out` and `gate-off/out`."""
    names: dict[str, str] = {}
    parts = {path: path.split("/") for path in paths}
    for count in range(1, max(map(len, parts.values()), default=0) + 1):
        tails = {path: "/".join(own[-count:]) for path, own in parts.items()}
        times = Counter(tails.values())
        names = {path: tail for path, tail in tails.items() if times[tail] == 1} | names
    return {path: names[path] for path in parts}


def describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"Cannot read {error.filename}: {error.strerror}."
    return "It is nested too deeply to be read." if isinstance(error, RecursionError) else str(error)


@functools.lru_cache(4096)
def _places_above(path: str) -> tuple[str, ...]:
    parent = os.path.dirname(path)
    return (path,) if parent == path else (path, *_places_above(parent))


def _stamp(file: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
