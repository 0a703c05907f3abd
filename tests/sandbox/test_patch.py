import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.common.diffs import touched_paths
from ctxagent.sandbox.files import EXECUTABLE, REGULAR, Change, File
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.sandbox.patch import make_patch
from support.repos import git, read_tree, write_files

NAMES = ["a.py", "dir/b c.txt", 'q"uote', "é.txt", os.fsdecode(b"caf\xe9"), "-dash", "tab\there"]
PIECES = [b"a", b"b", b"\n", b"\r\n", b"\xe9", b"\0", b"@@ -1 +1 @@", b"diff --git a/x b/x\n", b" "]

files = st.builds(
    File, st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), st.sampled_from([REGULAR, EXECUTABLE])
)
trees = st.dictionaries(st.sampled_from(NAMES), files, max_size=4)


@settings(max_examples=60)
@given(trees, trees)
def test_a_patch_turns_one_tree_into_the_other_byte_for_byte(before, after):
    changes = [Change(name, before.get(name), after.get(name)) for name in NAMES if before.get(name) != after.get(name)]
    patch = make_patch(changes)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), {name: file.data for name, file in before.items()})
        for name, file in before.items():
            Path(folder, name).chmod(file.mode & 0o777)
        git(folder, "apply", "--allow-empty", stdin=patch)
        assert read_tree(Path(folder)) == {name: file.data for name, file in after.items()}
        assert all(os.access(Path(folder, name), os.X_OK) == (f.mode == EXECUTABLE) for name, f in after.items())
    assert set(touched_paths(patch)) == {change.path for change in changes}


@given(st.lists(st.text("ab\n", max_size=40), max_size=10))
def test_bounded_output_does_not_depend_on_how_it_arrives(chunks):
    pieces, whole = BoundedOutput(40), BoundedOutput(40)
    for chunk in chunks:
        pieces.add(chunk.encode())
    whole.add("".join(chunks).encode())
    assert pieces.text() == whole.text()
    assert (whole.text() == "".join(chunks)) == (len("".join(chunks)) <= 40)
