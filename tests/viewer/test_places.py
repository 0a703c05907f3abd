"""The file and line that a quote shows, in what real programs print."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.common.diffs import read_patch
from ctxagent.viewer.loading.places import known_file, places_of_lines
from ctxagent.viewer.records import CallView
from support.repos import git, make_repo, write_files

FILES = {name: "".join(f"{name[-4]}_{n} = 'line {n}'\n" for n in range(1, 31)) for name in ("a.py", "src/b.py", "c.py")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files, and what a patch to line 20 of the second shows of them."""
    repo = make_repo(tmp_path_factory.mktemp("project"), FILES)
    write_files(repo, {"src/b.py": FILES["src/b.py"].replace("'line 20'", "0")})
    known = {file.path: known_file(file) for file in read_patch(git(repo, "diff"))}
    git(repo, "commit", "--quiet", "--all", "--message=Second")
    git(repo, "checkout", "--quiet", "HEAD~")
    return repo, known


def placed(project, command):
    """Map the name that each printed line assigns to the place that is given for that line."""
    repo, known = project
    output = subprocess.run(["bash", "-c", command], cwd=repo, capture_output=True, text=True).stdout
    call = CallView("o1", "bash", {"command": command}, f"[o1] exit code 0\n{output}")
    places = places_of_lines(call, known)
    return {
        line: places.get(at)
        for at, line in enumerate(call.text.split("\n"))
        if " = 'line " in line and "@@" not in line
    }


def truth(line):
    name, number = line.partition(" = ")[0][-4:].rpartition("_")[::2]
    return next(path for path in FILES if path[-4] == name[-1]), int(number)


@pytest.mark.parametrize(
    "command",
    [
        "grep -rn 'line 1' --include=*.py .",
        "git grep -n -B1 -A1 'line 7'",
        "grep -n 'line 2' a.py; grep -n 'line 1' c.py",
        "head -n 4 a.py src/b.py c.py",
        "tail -n +28 *.py src/b.py",
        "sed -n '5,9p' a.py && sed -n 12,14p c.py",
        "cd src && cat b.py",
        "nl -ba a.py | sed -n 3,6p; nl -ba c.py | sed -n '20,99p'; true",
        "cat -n a.py; cat -n c.py",
        "cat a.py; echo ------; cat c.py",
        'for f in a.py c.py src/b.py; do echo "=== $f ==="; cat $f; done',
        "cat a.py src/b.py",
        "cat c.py | head -5; head -3 a.py",
        "git show main",
    ],
)
def test_each_line_is_placed(project, command):
    places = placed(project, command)
    assert places and places == {line: truth(line) for line in places}


@pytest.mark.parametrize(
    "command",
    [
        "cat a.py c.py",
        "cat a.py src/b.py c.py",
        "cat -n c.py src/b.py",
        "cat a.py src/b.py | grep -n 'line 2'",
        "cat src/b.py | sort",
        "sed -n 25,40p a.py src/b.py",
        "sed -n 25,40p a.py; sed -n 1,9p c.py",
        "tail -n 5 a.py c.py",
        "head -2 a.py src/b.py; awk 'NR > 9' c.py",
        "grep -h 'line 2' a.py c.py",
        "cat a.py | tail -n 9 | head -3",
    ],
)
def test_where_the_output_leaves_it_open_nothing_wrong_is_said(project, command):
    places = placed(project, command)
    assert places
    for line, place in places.items():
        path, number = truth(line)
        assert not place or (path in place.path.split(" or ") and place.line in (None, number)), line


@pytest.mark.parametrize(
    ("arguments", "text", "place"),
    [
        ({"path": "/testbed/a.py"}, "[o1] a.py, lines 7-8 of 9\n7\tb.py:3: x\n8\tQUOTE", "a.py:8"),
        ({"command": "python t.py"}, 'Traceback:\n  File "/testbed/a.py", line 4, in f\n    QUOTE', "a.py:4"),
        ({"command": "pytest"}, ">       QUOTE\nE       assert 1 == 2\n\ntests/t.py:9: AssertionError", "tests/t.py:9"),
        ({"command": "pytest --tb=short"}, "src/a.py:12: in f\n    QUOTE", "src/a.py:12"),
        ({"command": "grep -rn Q ."}, "./my docs/a-1-b.md:3:QUOTE", "my docs/a-1-b.md:3"),
        ({"command": "cat a.py"}, "one\n[... 9 lines left out ...]\nQUOTE", "a.py"),
        ({"command": "python t.py"}, "12:30:45 QUOTE", "None"),
    ],
)
def test_views_traces_and_cut_output(arguments, text, place):
    places = places_of_lines(CallView("o1", "bash", arguments, text), {})
    assert str(places.get(text[: text.index("QUOTE")].count("\n"))) == place


WORDS = [
    "cat",
    "sed",
    "head",
    "tail",
    "grep",
    "nl",
    "echo",
    "cd",
    "-n",
    "9,2p",
    "0",
    "+3",
    "a.py",
    "*",
    "|",
    ";",
    "'",
    "\\",
]
LINES = [
    "==> a.py <==",
    "a.py",
    "+++ b/a.py",
    "@@ -1 +1 @@",
    "-x",
    "3\tx",
    "a.py:1:x",
    'File "a", line 1',
    "",
    "a landmark",
]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(WORDS), max_size=9), st.lists(st.sampled_from(LINES), max_size=8))
def test_any_command_and_output_can_be_read(words, lines):
    (file,) = read_patch("--- a/a.py\n+++ b/a.py\n@@ -5,2 +5 @@\n a landmark\n-x\n")
    call = CallView("o1", "bash", {"command": " ".join(words)}, "\n".join(lines))
    assert all(at >= 0 and place.path for at, place in places_of_lines(call, {"a.py": known_file(file)}).items())
