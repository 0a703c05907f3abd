import asyncio
import json
import shutil
from itertools import count

import pytest

from ctxagent.agent.verify.verify import Reviewer, verify
from ctxagent.store import load_config


@pytest.fixture
def check():
    """Verify a run's folder. `settings` are the reviewer's own."""

    def check(folder, settings=None, repo=None, **options):
        reviewer = Reviewer(config=load_config(overrides=settings), repo=repo and str(repo), **options)
        return asyncio.run(verify(folder, reviewer))

    return check


@pytest.fixture
def forged(tmp_path):
    """A copy of a run. Each change is a function of its records, or a pair of texts for the trajectory."""
    numbers = count()

    def forged(folder, *changes):
        copy = shutil.copytree(folder, tmp_path / f"forged-{next(numbers)}")
        text = (copy / "trajectory.jsonl").read_text()
        for change in changes:
            if callable(change):
                change(records := list(map(json.loads, text.splitlines())))
                text = "".join(json.dumps(record) + "\n" for record in records)
            else:
                assert change[0] in text
                text = text.replace(*change)
        (copy / "trajectory.jsonl").write_text(text)
        return copy

    return forged
