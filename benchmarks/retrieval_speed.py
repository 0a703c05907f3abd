"""The time, peak memory and recall of `pairs retrieve` over cached embeddings, beside an exact search.

    python benchmarks/retrieval_speed.py [IMAGES]

The embeddings are made up, in the shape of real ones: a direction that all share, topics, templates of very unequal
size within them, and differences that lie mostly in a few directions. Each has a tiny image file and a question.
All is written under TMPDIR, and removed afterwards.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np
from PIL import Image

from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.images import file_digest
from ctxagent.training.pairs.images.embeddings import open_cache
from ctxagent.training.pairs.images.nearest import NEIGHBOURS
from ctxagent.training.pairs.images.retrieve import RetrievalSettings

DIMENSIONS, TOPICS, IMAGES_PER_TEMPLATE, SAMPLE, PAIRS = 768, 40, 50, 1000, 6300
# The command itself, except that it also saves the neighbours that it found.
COMMAND = """
import sys, numpy
from ctxagent.cli.app import main
from ctxagent.training.pairs.images import nearest
find, file = nearest.find_nearest, sys.argv.pop()
nearest.find_nearest = lambda *given: (found := find(*given), numpy.save(file, found.indexes))[0]
main()
"""


def made_up_embeddings(count: int, chance: np.random.Generator) -> np.ndarray:
    spectrum = np.arange(1, DIMENSIONS + 1, dtype=np.float32) ** -0.5

    def directions(number: int, weights: np.ndarray) -> np.ndarray:
        return unit(chance.standard_normal((number, DIMENSIONS), np.float32) * weights)

    def skewed(choices: int, number: int) -> np.ndarray:
        weights = np.arange(1, choices + 1) ** -0.8
        return chance.choice(choices, number, p=weights / weights.sum())

    templates = count // IMAGES_PER_TEMPLATE
    topics = directions(1, spectrum) + directions(TOPICS, spectrum)
    topic_of, template_of = skewed(TOPICS, templates), skewed(templates, count)
    centres = unit(topics[topic_of] + 0.9 * directions(templates, spectrum))
    spreads = chance.uniform(0.25, 0.7, templates)
    vectors = np.empty((count, DIMENSIONS), np.float16)
    for topic in range(TOPICS):
        rows = np.flatnonzero(topic_of[template_of] == topic)
        own = spreads[template_of[rows], None].astype(np.float32) * directions(len(rows), chance.permutation(spectrum))
        vectors[rows] = unit(centres[template_of[rows]] + own)
    return vectors


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def write_pool(folder: Path, count: int, chance: np.random.Generator) -> list[str]:
    """A thousand pictures, whose files differ in bytes past their end."""
    pictures, digests = [io.BytesIO() for _ in range(1000)], []
    for picture in pictures:
        Image.frombytes("L", (8, 8), chance.bytes(64)).save(picture, "png")
    with (folder / "pool.jsonl").open("w") as pool:
        for number, answer in enumerate(chance.integers(4, size=count).tolist()):
            (image := folder / f"{number}.png").write_bytes(pictures[number % 1000].getvalue() + b"%d" % number)
            digests.append(file_digest(image))
            print(
                json.dumps({"image": image.name, "question": "How many bars are there?", "answer": answer}), file=pool
            )
    return digests


def compare_with_exact(vectors: np.ndarray, found: np.ndarray, chance: np.random.Generator) -> None:
    sample, full = chance.choice(len(vectors), SAMPLE, replace=False), vectors.astype(np.float32)
    began = time.process_time()
    similarities, exact = faiss.knn(full[sample], full, NEIGHBOURS + 1, faiss.METRIC_INNER_PRODUCT)
    seconds = (time.process_time() - began) * len(vectors) / SAMPLE
    print(f"  exact search alone, scaled up from {SAMPLE:,} images: {seconds:.0f} s of CPU")
    hits = (exact[:, 1:, None] == found[sample][:, None, :]).any(axis=2)
    similar = similarities[:, 1:] >= RetrievalSettings.min_similarity
    nearest = hits[similar[:, 0], 0]
    low, high = wilson_interval(nearest.mean(), len(nearest))
    print(f"  recall of the nearest, if similar enough: {nearest.mean():.1%} [{low:.1%}, {high:.1%}] of {len(nearest)}")
    print(f"  recall of all {NEIGHBOURS} that are: {hits[similar].mean():.1%} of {similar.sum():,}")


def main(count: int) -> None:
    chance = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["CTXAGENT_HOME"] = Path(name), str(Path(name, "state"))
        with open_cache(RetrievalSettings.embedder) as cache:
            cache.add(digests := write_pool(folder, count, chance), made_up_embeddings(count, chance))
        arguments = ["pairs", "retrieve", "pool.jsonl", "--count", str(PAIRS), "--out", "pairs.jsonl", "--json"]
        began = time.monotonic()
        command = [sys.executable, "-c", COMMAND, *arguments, "found.npy"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
            assert process.stdout
            result = json.loads(process.stdout.read())
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, result
        seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
        print(f"{count:,} images, {faiss.omp_get_max_threads()} threads, load {os.getloadavg()[0]:.1f}")
        print(f"  {result['pairs']:,} pairs in {seconds:.0f} s ({cpu:.0f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB")
        print("  left:", ", ".join(f"{row['filter']} {row['kept']}" for row in result["funnel"]), flush=True)
        with open_cache(RetrievalSettings.embedder) as cache:
            compare_with_exact(cache.read(digests), np.load(folder / "found.npy"), chance)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200_000)
