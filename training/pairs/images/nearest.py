"""Each vector's nearest neighbours, by faiss."""

import math
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from ctxagent.training.pairs.funnel import Progress
from ctxagent.training.pairs.images.embeddings import Vectors

NEIGHBOURS = 16
MOST_SEARCHED_EXACTLY = 20_000

_CELLS_PROBED = 6
_SAMPLES_PER_CELL = 40
_ROUNDS = 6
_AT_ONCE = 4096  # Ctrl-C is only noticed between calls.


class Nearest(NamedTuple):
    """A row for each vector, the nearest first. It holds the vector itself, and -1 where there are too few."""

    indexes: NDArray[np.int64]
    similarities: NDArray[np.float32]

    def matches(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """List each two indexes that are near each other once, the most similar first."""
        count, width = self.indexes.shape
        own, other = np.repeat(np.arange(count), width), self.indexes.ravel()
        real = (other >= 0) & (other != own)
        keys, first = np.unique((np.minimum(own, other) * count + np.maximum(own, other))[real], return_index=True)
        similarities = self.similarities.ravel()[real][first]
        order = np.argsort(-similarities, kind="stable")
        return np.stack(np.divmod(keys[order], count), axis=1), similarities[order]


def find_nearest(vectors: Vectors, progress: Progress) -> Nearest:
    """Exact for a small pool. A large one is cut into cells, and each vector meets those of the nearest few."""
    count, width = len(vectors), NEIGHBOURS + 1
    index, order = _exact(vectors) if count <= MOST_SEARCHED_EXACTLY else _in_cells(vectors, progress)
    nearest = Nearest(np.empty((count, width), np.int64), np.empty((count, width), np.float32))
    for start in range(0, count, _AT_ONCE):
        progress("Searching", start, count)
        rows = order[start : start + _AT_ONCE]
        nearest.similarities[rows], nearest.indexes[rows] = index.search(vectors[rows].astype(np.float32), width)
    return nearest


def _exact(vectors: Vectors) -> tuple[Any, NDArray[np.int64]]:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors.astype(np.float32))
    return index, np.arange(len(vectors))


def _in_cells(vectors: Vectors, progress: Progress) -> tuple[Any, NDArray[np.int64]]:
    """Also the vectors cell by cell: searched in that order, they find their cells in the processor's cache."""
    count, cells = len(vectors), int(2 * math.sqrt(len(vectors)))
    index: Any = faiss.index_factory(vectors.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
    index.nprobe, index.cp.niter, index.cp.spherical = _CELLS_PROBED, _ROUNDS, True
    progress("Indexing", 0, count)
    index.train(vectors[np.random.default_rng(0).permutation(count)[: cells * _SAMPLES_PER_CELL]].astype(np.float32))
    for start in range(0, count, _AT_ONCE):
        progress("Indexing", start, count)
        index.add(vectors[start : start + _AT_ONCE].astype(np.float32))
    lists = index.invlists
    members = [
        faiss.rev_swig_ptr(lists.get_ids(cell), size) for cell in range(cells) if (size := lists.list_size(cell))
    ]
    return index, np.concatenate(members)
