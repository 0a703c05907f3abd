"""Each image's embedding, worked out once for each model and kept in the state folder."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.common.home import state_dir
from ctxagent.evals.importing.record import Skipped
from ctxagent.models.spec import file_stamps
from ctxagent.store.images import read_picture
from ctxagent.training.pairs.funnel import Progress
from ctxagent.training.pairs.images.pool import DECODED, ImagePairs, PooledImage

Vectors = NDArray[np.float16]

_BATCH = 16
_VERSION = 1  # Of the table, and of how an image is prepared.


class EmbeddingCache:
    """Embeddings by the digest of an image's bytes. Several processes may share it."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS embeddings (image TEXT PRIMARY KEY, vector BLOB NOT NULL)")

    def digests(self) -> set[str]:
        return {digest for (digest,) in self._connection.execute("SELECT image FROM embeddings")}

    def add(self, digests: Sequence[str], vectors: Vectors) -> None:
        rows = zip(digests, (vector.tobytes() for vector in vectors), strict=True)
        with self._connection:
            self._connection.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)

    def read(self, digests: Sequence[str]) -> Vectors:
        data = bytearray()
        for digest in digests:
            data += self._connection.execute("SELECT vector FROM embeddings WHERE image = ?", [digest]).fetchone()[0]
        return np.frombuffer(data, np.float16).reshape(len(digests), -1 if digests else 0)


@contextlib.contextmanager
def open_cache(model: str) -> Iterator[EmbeddingCache]:
    """Open a model's cache. A folder's files are part of its name, so new weights start a new cache."""
    name = digest_of_value((_VERSION, file_stamps(model) or model), 16)
    path = state_dir("embeddings") / f"{name}.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as connection:
            yield EmbeddingCache(connection)
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot use the embeddings in {path} ({error}). Free some space, or remove it.") from None


def embed(
    entries: list[PooledImage], model: str, found: ImagePairs, progress: Progress
) -> tuple[list[PooledImage], Vectors]:
    """The entries whose images can be decoded, with vectors of length 1. The model is loaded only if it is needed."""
    with open_cache(model) as cache:
        known, embedder = cache.digests(), None
        missing = [entry for entry in entries if entry.digest not in known]
        for start in range(0, len(missing), _BATCH):
            progress("Embedding", start, len(missing))
            pictures = {}
            for entry in missing[start : start + _BATCH]:
                try:
                    pictures[entry.digest] = read_picture(entry.image)
                except InputError as error:
                    found.skipped.append(Skipped("an image", str(error).rstrip(".")))
            if pictures:
                embedder = embedder or optional("ctxagent.training.pairs.images.embedder", "images").Embedder(model)
                cache.add(list(pictures), embedder.embed(list(pictures.values())))
                known.update(pictures)
        entries = found.funnel.keep(DECODED, entries, lambda entry: entry.digest in known)
        return entries, cache.read([entry.digest for entry in entries])
