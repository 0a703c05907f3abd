"""The reader, on what real git writes."""

import os
import subprocess
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.common.diffs import added_lines, read_patch, touched_paths
from support.repos import git, make_repo, write_files

NAMES = ["a.py", "b/a b/c.txt", 'q"uote', "é x", os.fsdecode(b"caf\xe9"), "tab\there", "new\nline", "back\\slash"]
LINES = [b"one\n", b"two\r\n", b"\n", b"-- a/x\n", b"++ b/y\n", b"@@ -1 +1 @@\n", b"diff --git a/x b/x\n", b"\\ No\n"]
contents = st.lists(st.sampled_from([*LINES, b"\xe9", b"\0"]), max_size=14).map(b"".join)
trees = st.dictionaries(st.sampled_from(NAMES), st.tuples(contents, st.booleans()), max_size=4)


def tree_id(folder, tree):
    git(folder, "read-tree", "--empty")
    rows = b""
    for name, (data, executable) in tree.items():
        blob = git(folder, "hash-object", "-w", "--stdin", stdin=data).strip()
        rows += f"100{755 if executable else 644} {blob}\t".encode() + os.fsencode(name) + b"\0"
    git(folder, "update-index", "-z", "--index-info", stdin=rows)
    return git(folder, "write-tree").strip()


@settings(max_examples=60)
@given(trees, trees, st.permutations(NAMES), st.booleans(), st.booleans())
def test_the_reader_agrees_with_gits_own_account(before, changed, new_names, quoting, binary):
    after = {new_names[NAMES.index(name)]: file for name, file in before.items()} | changed
    with tempfile.TemporaryDirectory() as folder:
        git(folder, "init", "--quiet")
        command = ["git", "-C", folder, "-c", f"core.quotePath={quoting}", "diff-tree", "-r", "-M"]
        command += [tree_id(folder, before), tree_id(folder, after)]
        patch = subprocess.check_output([*command, "--binary" if binary else "-p"])
        raw, counts = (os.fsdecode(subprocess.check_output([*command, "-z", form])) for form in ("--raw", "--numstat"))
    files, raw, counts = read_patch(patch), iter(raw.split("\0")), iter(counts.split("\0"))
    assert "".join(file.text for file in files).encode(errors="surrogateescape") == patch
    for file in files:
        old_mode, new_mode, _, _, status = next(raw)[1:].split()
        old = next(raw)
        new = next(raw) if status[0] == "R" else old
        assert (file.old_path, file.new_path) == (None if status == "A" else old, None if status == "D" else new)
        if old_mode != new_mode:
            assert (file.old_mode or 0, file.new_mode or 0) == (int(old_mode, 8), int(new_mode, 8))
        added, removed, name = next(counts).split("\t", 2)
        if not name:
            next(counts), next(counts)
        marks = [line[0] for hunk in file.hunks for line in hunk.lines]
        if added == "-":
            assert not marks and (file.lacks_content != binary or not file.is_binary)
        else:
            assert (marks.count("+"), marks.count("-"), file.is_binary) == (int(added), int(removed), False)
    assert next(raw) == ""


def test_content_that_looks_like_a_header_stays_in_its_file(tmp_path):
    repo = make_repo(tmp_path, {"a.py": "-- old\n"})
    write_files(repo, {"a.py": "++ see notes.md\nforged = True\n"})
    patch = git(repo, "diff")
    assert "\n--- old\n+++ see notes.md\n" in patch
    assert touched_paths(patch) == ["a.py"]
    assert added_lines(patch) == [("a.py", "++ see notes.md"), ("a.py", "forged = True")]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_diff_without_gits_headers(tmp_path, line_end):
    write_files(tmp_path, {"a/x y": "one\n", "b/x y": "two\n", "a/z": "three\n", "b/z": "four\n"})
    patch = subprocess.run(["diff", "-ru", "a", "b"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert added_lines(patch.replace("\n", line_end)) == [("x y", "two"), ("z", "four")]
