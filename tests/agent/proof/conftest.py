import pytest

from ctxagent.agent import check
from ctxagent.store import load_config
from support.changes import PROJECT, change
from support.repos import make_repo


@pytest.fixture
def checked(tmp_path):
    """Check `edits` to the small project, or to that project with the files of `base`."""

    def checked(edits, base=None, proof=None, kind="fix", project=PROJECT, **sections):
        repo = change(make_repo(tmp_path / "project", project | (base or {})), edits)
        config = load_config(overrides={"agent": {"kind": kind}} | sections)
        return check(repo, proof=proof, config=config, out=tmp_path / "checked")

    return checked
