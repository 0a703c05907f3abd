"""Patches come from prediction files, data sets and other agents' logs, in any state."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings

from ctxagent.agent.delivery.annotated_patch import annotate
from ctxagent.common.diffs import added_lines, patch_bytes, read_hunks, read_patch, touched_paths
from ctxagent.sandbox.git import GitError
from ctxagent.sandbox.patch import apply_patch
from support.fuzzing import damaged_text
from support.repos import read_tree, write_files

FILES = {"tree/a.py": "one\ntwo\nthree\n", "beside.txt": "mine\n"}
PATCH = """\
diff --git a/a.py b/a.py
--- a/a.py
+++ b/a.py
@@ -1,3 +1,3 @@ heading
 one
-two
+-- deux
 three
diff --git "a/caf\\303\\251" "b/caf\\303\\251"
new file mode 100644
--- /dev/null
+++ "b/caf\\303\\251"
@@ -0,0 +1 @@
+new
\\ No newline at end of file
"""
PIECES = [*'\n\r\0"\\ \t', "../", "\udce9", "\ud800", "\\777", "\\N", "9" * 5000, "@@ -1 +1 @@\n", "diff --git "]
patches = damaged_text(PATCH, PIECES)


@settings(max_examples=400)
@given(patches)
@example(PATCH.replace("+1,3", "+" + "9" * 5000))
@example(PATCH.replace("251", "777"))
@example(PATCH.replace("deux", "\ud800"))
def test_any_patch_can_be_read(patch):
    assert all(touched_paths(patch))
    assert patch.endswith("".join(file.text for file in read_patch(patch)))
    assert all(f"+{line}" in patch for _, line in added_lines(patch))
    assert all(line[0] in " +-" for hunk in read_hunks(patch) for line in hunk.lines)
    assert len(list(annotate(patch_bytes(patch), []))) >= f"\n{patch.strip()}".count("\ndiff --git ")


@settings(max_examples=100)
@given(patches)
@example(PATCH.replace("/caf", "/../caf"))
def test_any_patch_applies_inside_its_folder_or_changes_nothing(patch):
    with tempfile.TemporaryDirectory() as name:
        before = read_tree(folder := write_files(Path(name), FILES))
        try:
            apply_patch(folder / "tree", patch_bytes(patch))
        except GitError as error:
            assert str(error) and read_tree(folder) == before
        else:
            assert [item for item in read_tree(folder).items() if not item[0].startswith("tree/")] == [
                ("beside.txt", b"mine\n")
            ]


def test_the_undamaged_patch_applies(tmp_path):
    apply_patch(write_files(tmp_path, FILES) / "tree", patch_bytes(PATCH))
    assert read_tree(tmp_path / "tree") == {"a.py": b"one\n-- deux\nthree\n", "café": b"new"}
    with pytest.raises(GitError):
        apply_patch(tmp_path / "tree", patch_bytes(PATCH))
