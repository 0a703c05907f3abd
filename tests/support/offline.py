"""Real SWE-bench tasks that run without images, and recorded runs on them. The data is not part of the project."""

import json
import os
import shlex
import tempfile
from pathlib import Path

import platformdirs

from ctxagent.evals.tasks.sdists import unpack_sdist

DATA = Path(os.environ.get("SWEBENCH_DATA", Path(__file__).parents[3] / "shared/data/swebench"))


def rows(name):
    path = DATA / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def task(instance_id):
    return next(row for row in rows("offline.jsonl") if row["instance_id"] == instance_id)


def environment(row):
    return {"python": row["python"], "setup": f"pip install --no-deps {shlex.join(row['pip'])}", "setup_inputs": []}


def source_tree(requirement, sha256):
    """The unpacked sdist, downloaded once. Callers must not change it."""
    folder = platformdirs.user_cache_path("ctxagent-tests") / sha256
    if not folder.exists():
        with tempfile.TemporaryDirectory(
            dir=platformdirs.user_cache_path("ctxagent-tests", ensure_exists=True)
        ) as work:
            unpack_sdist(requirement, sha256, Path(work, "tree"))
            folder.mkdir()
            Path(work, "tree").rename(folder / "tree")
    return next(folder.iterdir())
