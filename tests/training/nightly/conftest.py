import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A ledger and a registry for each test. Environments stay shared, since they are slow to build."""
    shared, own = Path(os.environ["CTXAGENT_HOME"], "cache"), tmp_path / "home"
    shared.mkdir(exist_ok=True)
    own.mkdir()
    (own / "cache").symlink_to(shared)
    monkeypatch.setenv("CTXAGENT_HOME", str(own))
    return own
