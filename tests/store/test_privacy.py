"""Who can read what is stored, and what a published copy of a run holds."""

import json
import os
import stat
from datetime import UTC, datetime

import pytest

from ctxagent.common.files import replacing, write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store import read_trajectory
from ctxagent.store.records import write_record
from ctxagent.store.redacted_runs import copy_for_publishing
from ctxagent.store.secrets import redactor_for
from ctxagent.store.shared import Feedback, Folder
from support.actions import WHOLE_FIX, bash, fix, view, write
from support.command import ctxagent
from support.credentials import PASSWORD, PRIVATE_KEY, TOKEN
from support.repos import make_repo, read_tree

RECORD = Feedback(verdict="accept", at=datetime.now(UTC))
KEY_LINE = PRIVATE_KEY.split("\n")[2]


@pytest.fixture(params=[0o000, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def permissions(folder):
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def test_what_is_stored_is_private_and_the_users_folder_keeps_its_permissions(tmp_path, monkeypatch, umask):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "data/state"))
    write_atomically(state_dir("runs", "one") / "patch.diff", b"")
    write_record(tmp_path / "out/batch/record.json", RECORD, spare=True)
    with replacing(tmp_path / "rows/rows.jsonl") as file:
        file.write("{}")
    assert set(permissions(tmp_path).values()) == {0o700, 0o600}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_teams_share_stays_readable_by_the_team(tmp_path, umask):
    tmp_path.chmod(0o770)
    Folder(tmp_path).put("feedback", "a", RECORD)
    assert permissions(tmp_path) == {"feedback": 0o770, "feedback/a.json": 0o640}


def test_a_run_with_nothing_to_hide_is_copied_exactly_but_for_its_debug_log(run, tmp_path):
    out = run(*WHOLE_FIX).result.out
    assert copy_for_publishing(out, tmp_path / "copy", redactor_for()) == []
    (out / "ctxagent.log").unlink()
    assert read_tree(tmp_path / "copy") == read_tree(out)


def test_a_copy_lacks_the_secrets_and_keeps_the_patch_and_the_spans(run, tmp_path):
    out = run(view(), fix(), write("/tmp/key", PRIVATE_KEY), bash("echo password=hunter2hunter; echo end")).result.out
    assert KEY_LINE in (out / "trajectory.jsonl").read_text()
    (note,) = copy_for_publishing(out, tmp_path / "copy", redactor_for())
    copy = read_tree(tmp_path / "copy")
    assert note.startswith("trajectory.jsonl") and copy["patch.diff"] == (out / "patch.diff").read_bytes()
    assert KEY_LINE not in repr(copy) and "hunter2" not in repr(copy)
    steps = read_trajectory(tmp_path / "copy").steps
    assert steps[3].replies[0].shown_output.endswith("password=[redacted]\nend")
    assert "[redacted]" in json.loads(steps[2].turn.calls[0].arguments)["command"]


def test_a_patch_that_shows_a_secret_is_withheld_everywhere_and_never_rewritten(run, tmp_path):
    repo = make_repo(tmp_path / "leaky", {"calc.py": f"KEY = '{TOKEN}'\ndef add(a, b):\n    return a - b\n"})
    (tmp_path / "share").mkdir()
    out = run(*WHOLE_FIX, repo=repo, share={"place": str(tmp_path / "share")}).result.out
    assert TOKEN in (out / "patch.diff").read_text() and read_tree(tmp_path / "share") == {}

    notes = copy_for_publishing(out, tmp_path / "copy", redactor_for())
    assert (
        "withheld" in notes[0] and "calc.py" in notes[0] and list(read_tree(tmp_path / "copy")) == ["trajectory.jsonl"]
    )
    exported = ctxagent("export", out, "--out", tmp_path / "rows.jsonl")
    assert "withheld" in exported.stderr and json.loads((tmp_path / "rows.jsonl").read_text())["patch"] == ""
    judged = ctxagent("feedback", out, "accept", "--set", f"share.place={tmp_path / 'share'}")
    assert "withheld" in judged.stderr and not (tmp_path / "share/runs").exists()


def test_a_log_is_redacted_as_it_is_written():
    lines = ["one\n", *PRIVATE_KEY.splitlines(keepends=True), f"cut {TOKEN[:20]}\n", f"cut {PASSWORD[:15]}\n", "two"]
    log = list(Redactor([PASSWORD]).lines_for_publishing(lines))
    assert log == ["one\n", "[redacted]\n", "cut [redacted]\n", "cut [redacted]\n", "two\n"]
