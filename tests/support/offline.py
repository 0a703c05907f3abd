"""Real SWE-bench tasks that run without images, and recorded runs on them. The data is not part of the project."""

import hashlib
import io
import json
import os
import re
import shlex
import tarfile
from pathlib import Path

import httpx
import platformdirs
from pip._internal.models.index import PyPI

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
        index = os.environ.get("PIP_INDEX_URL", PyPI.simple_url).rstrip("/")
        page = httpx.get(f"{index}/{requirement.partition('==')[0].lower()}/", follow_redirects=True, timeout=120)
        link = re.search(rf'href="([^"]+)#sha256={sha256}"', page.text)[1]
        data = httpx.get(page.url.join(link), follow_redirects=True, timeout=300).content
        assert hashlib.sha256(data).hexdigest() == sha256
        partial = folder.with_suffix(f".{os.getpid()}")
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extractall(partial, filter="data")
        partial.rename(folder)
    return next(folder.iterdir())
