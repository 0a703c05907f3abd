"""The logs of Codex, Gemini CLI and Claude Code.

Those in `sessions/` were written by the releases in their names, with a scripted model. Their paths and the hook's
words were replaced, long texts were cut short, and rows and fields about usage and requests were dropped.
"""

import difflib
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.common.diffs import read_hunks, touched_paths
from ctxagent.evals.importing.edits import EditedFile
from ctxagent.evals.importing.export import Export
from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.importing.sources import read_runs
from ctxagent.sandbox.patch import apply_patch
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.mine import Miner
from support.changes import PRICES
from support.fuzzing import damaged_json
from support.repos import read_tree, write_files

SESSIONS = sorted((Path(__file__).parent / "sessions").iterdir())
CLAUDE, CODEX, GEMINI = (next(p for p in SESSIONS if release in p.name) for release in ("2.1.358", "0.177", "0.72"))
each_session = pytest.mark.parametrize("log", SESSIONS, ids=lambda path: path.name)


def rows_of(log):
    return [json.loads(text) for text in ([log.read_text()] if log.suffix == ".json" else log.read_text().splitlines())]


def read(folder, rows, tail=""):
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    [run] = read_runs([str(folder / "log.jsonl")])
    return run


def codex_edit(path, **change):
    item = {"type": "FileChange", "id": "c", "status": "completed", "changes": {path: {"type": "update", **change}}}
    return {"type": "event_msg", "payload": {"type": "item_completed", "item": item}}


def claude_row(uuid, kind, content, **fields):
    return {"type": kind, "uuid": uuid, "sessionId": "s", "message": {"id": "m", "content": content}, **fields}


@each_session
def test_a_session_gives_its_request_its_calls_and_one_patch(log):
    [run] = read_runs([str(log)])
    assert (run.format, run.issue, run.repo, run.warning) == (log.name.rpartition("-")[0], "Fix double.", "shop", "")
    assert "def parse(text):" in run.actions[0].output and "3" in run.actions[1].output and run.model
    assert [action.edits for action in run.actions[:4]] == [False, False, True, True]
    assert "prices.py::double" in Fix.of_run(run).functions
    changed = [line for hunk in read_hunks(run.patch) for line in hunk.lines if line[0] != " "]
    last_edit = "* 3" if "0.58" in log.name else "* 2"  # That release has no hook to send it back.
    assert changed == ["+x = 1", "-    return number + 2", f"+    return number {last_edit}"]


@pytest.mark.parametrize("log", [CLAUDE, CODEX, GEMINI], ids=lambda path: path.name)
def test_the_patch_applies_and_a_session_that_is_still_being_written_is_read(log, tmp_path):
    run = read(tmp_path, rows_of(log), tail='{"type": "us')
    assert "damaged line" in run.warning and "does not pass" in run.steps[4].note and len(run.steps) == 8
    apply_patch(write_files(tmp_path / "tree", {"prices.py": PRICES}), run.patch.encode())
    assert read_tree(tmp_path / "tree") == {"prices.py": PRICES.replace("+ 2", "* 2").encode(), "new.py": b"x = 1\n"}


def test_sessions_of_different_agents_make_pairs_that_hide_their_edits(tmp_path):
    for log, word, operator in ((CLAUDE, "halves", "* 2"), (CODEX, "triples", "<< 1"), (GEMINI, "negates", "/ 0.5")):
        text = log.read_text().replace("Fix double.", f"Doubling prices {word} them.").replace("* 2", operator)
        write_files(tmp_path, {log.name: text})
    pairs = [pair.model_dump_json() for mirrored in Miner([str(tmp_path)]).mirrored_pairs() for pair in mirrored]
    assert pairs and all("number + 2" in pair and "number * 3" not in pair for pair in pairs)


def test_a_move_a_deletion_and_a_file_outside_the_project(tmp_path):
    edits = [
        codex_edit("/srv/shop/a.py", unified_diff="@@ -9 +9 @@\n-a\n+b\n", move_path="/srv/shop/b.py"),
        codex_edit("/srv/shop/new.py", type="delete", content="x = 1\n"),
        codex_edit("/srv/shop/old.py", type="delete", content="y\n"),
        codex_edit("/srv/shop/../plan.md", type="add", content="A plan.\n"),
    ]
    patch = read(tmp_path, [*rows_of(CODEX), *edits]).patch
    assert touched_paths(patch) == ["a.py", "b.py", "old.py", "prices.py"] and "deleted file mode" in patch


def test_a_file_that_changed_between_two_edits_is_left_out_and_named(tmp_path):
    run = read(tmp_path, [*rows_of(CODEX), codex_edit("prices.py", unified_diff="@@ -6 +6 @@\n-reformatted\n+x\n")])
    assert touched_paths(run.patch) == ["new.py"] and "lacks prices.py" in run.warning


def test_the_issue_is_what_the_user_typed_up_to_the_last_edit(tmp_path):
    created = {"type": "create", "filePath": "/srv/shop/b.py", "content": "b\n", "structuredPatch": []}
    later = [
        claude_row("1", "user", "<command-name>/fix</command-name><command-args>Add b.</command-args>"),
        claude_row("2", "user", "<local-command-stdout>Compacted.</local-command-stdout>"),
        claude_row("3", "user", "A summary.", isCompactSummary=True),
        claude_row("4", "assistant", [{"type": "thinking", "thinking": "Hm."}]),
        claude_row("5", "assistant", [{"type": "text", "text": "I delegate."}]),
        claude_row("6", "user", "A sub-agent's task.", isSidechain=True, toolUseResult=created),
        claude_row("7", "user", "Thanks."),
    ]
    run = read(tmp_path, [*rows_of(CLAUDE), *later, *later])
    assert run.issue == "Fix double.\n\nAdd b." and "b.py" in touched_paths(run.patch)
    assert (run.steps[-1].reasoning, run.steps[-1].text, run.steps[-1].note) == ("Hm.", "I delegate.", "Thanks.")


def test_a_windows_path_is_relative_to_the_project_too(tmp_path):
    rows = json.loads(
        json.dumps(rows_of(CLAUDE)).replace("/srv/shop/", r"C:\\shop\\").replace("/srv/shop", r"C:\\shop")
    )
    run = read(tmp_path, rows)
    assert (run.repo, touched_paths(run.patch)) == ("shop", ["new.py", "prices.py"])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=5), st.booleans()
)
def test_edits_that_show_only_their_surroundings_add_up_to_a_patch_that_applies(edits, has_numbers):
    first = lines = [f"line {number}\n" for number in range(40)]
    file = EditedFile()
    for number, (start, removed, added) in enumerate(edits if has_numbers else edits[:1]):
        after = [*lines[:start], *(f"new {number} {each}\n" for each in range(added)), *lines[start + removed :]]
        hunks = read_hunks("".join(difflib.unified_diff(lines, after, "a/f", "b/f", n=1)))
        file.apply([(hunk.old_start if has_numbers else None, hunk.lines) for hunk in hunks])
        lines = after
    patch = file.diff("f", "f", lambda lines: "")
    assert not file.is_lost and bool(patch) == (lines != first)
    with tempfile.TemporaryDirectory() as folder:
        if patch:
            apply_patch(write_files(Path(folder), {"f": "".join(first)}), patch.encode())
            assert Path(folder, "f").read_text() == "".join(lines)


@each_session
@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_session_is_read_or_explained(log, data):
    rows = rows_of(log)
    index = data.draw(st.integers(0, len(rows) - 1))
    rows[index] = data.draw(damaged_json(rows[index]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (job := Export([folder])).to_atif(Path(folder, ".atif"))
    assert job.counts["runs"] or (
        job.skipped and all(isinstance(each, Skipped) and each.reason for each in job.skipped)
    )
