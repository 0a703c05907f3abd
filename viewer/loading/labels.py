"""What a reviewer could miss among a patch's lines: what it does to whole files, and to tests."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ctxagent.agent.proof.paths import is_test, suffix
from ctxagent.common.diffs import DiffHunk, FileDiff
from ctxagent.common.text import some_of
from ctxagent.sandbox.files import EXECUTABLE, SYMLINK
from ctxagent.sandbox.git import GITLINK
from ctxagent.viewer.records import Label

_NAMES_SHOWN = 3
_LONGEST_LINE = 500

_TEST = re.compile(
    r"\s*(?:(?:async )?def (test\w*)|func (?:\(.*?\) )?(Test\w*)\(|TEST(?:_[FP])?\(\s*(\w+,\s*\w+)"
    r"""|[xf]?(?:it|test|TEST_CASE)(?:\.\w+)*[( ]\s*(?:'(.+?)'|"(.+?)"|`(.+?)`))"""
)
_TEST_ATTRIBUTE = re.compile(r"\s*(#\[(\w+::)*(test|rstest)\b|@(Parameterized)?Test\b|\[(Fact|Theory|Test)\b)")
_FUNCTION = re.compile(r"\b(?:fn|void|fun|Task) (\w+)")
_SKIP = re.compile(
    r"\s*(@(pytest\.mark\.|mark\.|unittest\.)?(skip|xfail|expectedFailure)|(pytest\.(skip|xfail)|self\.skipTest)\("
    r"|pytestmark\b.*\.(skip|xfail)|(it|test|describe)\.(skip|todo|only)\b|x(it|test|describe)\(|t\.Skip(Now|f)?\("
    r"|#\[ignore\b|@(Disabled|Ignore)\b|GTEST_SKIP\()"
)


def file_labels(file: FileDiff) -> list[Label]:
    labels = []
    if file.old_path is None:
        labels.append(Label("good", "new file"))
    elif file.new_path is None:
        labels.append(Label("bad", "deleted"))
    elif file.old_path != file.new_path:
        labels.append(Label("plain", f"{'copied' if file.is_copy else 'moved'} from {file.old_path}"))
    if (mode := file.new_mode) in (SYMLINK, GITLINK):
        labels.append(Label("warn", "symbolic link" if mode == SYMLINK else "submodule"))
    elif mode and (mode == EXECUTABLE) != (file.old_mode == EXECUTABLE):
        labels.append(Label("warn", "made executable" if mode == EXECUTABLE else "no longer executable"))
    if file.is_binary:
        labels.append(Label("warn", "binary, without its content" if file.lacks_content else "binary"))
    return labels


class TestLabels:
    """Labels the hunks that remove, skip or rewrite tests. `changed` holds the verdict's ids of rewritten tests."""

    __test__ = False

    def __init__(self, files: Sequence[FileDiff], changed: Sequence[str] = ()) -> None:
        self._changed = changed
        hunks = [hunk for file in files for hunk in file.hunks]
        # A test that is added again, anywhere, has only moved or changed.
        self._gone = _count_tests(hunks, "-") - _count_tests(hunks, "+")

    def of(self, hunk: DiffHunk) -> Iterator[Label]:
        kept = set(_tests(hunk, "+"))
        if gone := [name for name in _tests(hunk, "-") if name in self._gone and name not in kept]:
            yield Label("bad", f"removes {some_of(gone, _NAMES_SHOWN)}")
        skips = Counter(line[0] for line in hunk.lines if _SKIP.match(line[1:_LONGEST_LINE]))
        if skips["+"] > skips["-"] and _may_hold_tests(hunk.path):
            yield Label("bad", "skips tests")
        if rewritten := [name for name in _tests_touched(hunk) if self._is_changed(name, hunk.path)]:
            yield Label("warn", f"rewrites {some_of(rewritten, _NAMES_SHOWN)}")
        elif hunk.path in self._changed:
            yield Label("warn", "rewrites tests")

    def _is_changed(self, name: str, path: str) -> bool:
        own = (
            test.partition("::")[2] or test for test in self._changed if ".py::" not in test or test.startswith(path)
        )
        return any(re.search(rf"(?<!\w){re.escape(name)}(?![\w.])", test) for test in own)


def _may_hold_tests(path: str) -> bool:
    return is_test(path) or suffix(path) == ".rs"


def _count_tests(hunks: Iterable[DiffHunk], sign: str) -> Counter[str]:
    return Counter(name for hunk in hunks for name in _tests(hunk, sign))


def _tests(hunk: DiffHunk, sign: str) -> Iterator[str]:
    """Name the tests that begin in a hunk's removed lines, or in its added ones."""
    lines = (line for line in hunk.lines if line[0] in (" ", sign)) if _may_hold_tests(hunk.path) else ()
    return (name for name, is_changed in _beginnings(lines) if name and is_changed)


def _tests_touched(hunk: DiffHunk) -> list[str]:
    """Name the tests in which a hunk's changed lines lie."""
    lines = [f" {hunk.heading}", *hunk.lines]
    current, touched = "", []
    for line, (name, _) in zip(lines, _beginnings(lines), strict=True):
        current = name or current
        if current and line[0] != " " and line[1:].strip():
            touched.append(current)
    return list(dict.fromkeys(touched))


def _beginnings(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """For each line, name the test that begins there, if any, and say whether the hunk changes what makes it one."""
    attribute = ""
    for line in lines:
        text, name = line[1:_LONGEST_LINE], ""
        attribute = line[0] if _TEST_ATTRIBUTE.match(text) else attribute
        is_changed = line[0] != " " or bool(attribute.strip())
        if found := _TEST.match(text) or (_FUNCTION.search(text) if attribute else None):
            name, attribute = next(filter(None, found.groups())), ""
        yield name, is_changed
