"""Finding the files of a patch that belong to the proof's check, although their paths do not say so."""

import os
import posixpath
import re
from collections.abc import Sequence

from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.paths import is_code, is_test, suffix
from ctxagent.agent.proof.split import SplitPatch, text_of
from ctxagent.common import shell_text
from ctxagent.sandbox.files import File, Files, stem
from ctxagent.sandbox.git import private_git

_MOST_EXPERIMENTS = 4
_MOST_DATA_FILES = 20
_LAUNCHERS = ("Makefile", "justfile", "package.json", "tox.ini", "CMakeLists.txt")
_NAMED_LIKE_A_CHECK = re.compile(r"(?i)(^|[_.-])(check|verify|smoke|repro|test|selftest|spec)s?($|[_.\d-])")
_NAMED_LIKE_A_LAUNCHER = re.compile(r"(?i)(^|[_.-]|run)(ci|lint|check|test|verify)s?([_-].*)?\.(sh|py|[cm]?js)$")
_ASSERTION = re.compile(r"(?i)\b(\w+[._])?assert|\bexpect\s*\(|\b(EXPECT|REQUIRE|CHECK)\w*\(")
_FAILS_ON_PURPOSE = re.compile(r"\bexit\b(?!\s*\(\s*main)|SystemExit|exitCode|\braise\b|\bthrow\b|(?m:^\s*(\[|test ))")


async def find_check_files(patch: SplitPatch, command: str, scratch: Files, forks: Forks, timeout: float) -> list[str]:
    """List the proof's own scripts, and the files that hold what it expects."""
    snapshot = patch.snapshot
    named = shell_text.file_names(command)
    launchers = [p for p in snapshot.paths if p in _LAUNCHERS or (p.endswith(".sh") and posixpath.basename(p) in named)]
    launched = "\n".join([command, *map(snapshot.text, launchers), *(text_of(file) for file in scratch.values())])
    run = shell_text.scripts_run(command) | shell_text.scripts_run(re.sub(r"""['"@]""", "\n", launched))
    scripts = [
        p for p in patch.written if posixpath.basename(p) in run or (is_code(p) and _is_named_check(p, launched))
    ]
    has_other_code = any(is_code(path) and path not in scripts for path in patch.paths("fix"))

    async def is_check(path: str) -> bool:
        change = patch.changes[path]
        texts = text_of(change.before) + text_of(change.after)
        if not change.before and has_other_code:
            return True  # Else the proof would fail without the fix merely because its script is missing.
        if ">>> " in texts and "doctest" in launched + texts:
            return False  # The parser has told its tests from its code.
        is_named_so = _NAMED_LIKE_A_CHECK.search(stem(path)) is not None
        if not (is_named_so or _ASSERTION.search(texts) or _FAILS_ON_PURPOSE.search(texts)):
            return False
        if is_named_so and _ASSERTION.search(texts) and re.search(r"\bmain\s*\(|\bdef test", texts):
            return True  # Emptied, it would not link, or its runner would find nothing to run.
        # A proof that passes with an empty file in its place asks nothing of this file. It is the one that asks.
        emptied = {**scratch, **patch.without(), path: File(b"", change.after.mode if change.after else 0)}
        return (await forks.run(command, emptied, timeout)).exit_code == 0

    found = [path for path in scripts[:_MOST_EXPERIMENTS] if await is_check(path)]
    checks = [launched, *(text_of(patch.changes[path].after) for path in [*found, *patch.paths("test")])]
    data = [path for path in patch.written if not is_code(path) and path not in scripts][:_MOST_DATA_FILES]
    opened = shell_text.file_names("\n".join([command, *checks[1:], *(text_of(file) for file in scratch.values())]))
    return found + [path for path in data if _is_expectation(path, opened, named | run, patch)]


def find_launchers(patch: SplitPatch, commands: Sequence[str]) -> list[str]:
    """List the base's scripts that the patch changes and that these commands run, also through `make` or `npm`."""
    snapshot, direct = patch.snapshot, shell_text.scripts_run("\n".join(commands))
    scripts = [path for path in snapshot.paths if path.endswith(".sh") and posixpath.basename(path) in direct]
    texts = "\n".join(map(snapshot.text, [*_LAUNCHERS, *scripts]))
    indirect = set(filter(_NAMED_LIKE_A_LAUNCHER.search, shell_text.file_names(texts)))
    changed = [path for path in patch.paths("fix") if path in snapshot and (is_code(path) or not suffix(path))]
    return [path for path in changed if posixpath.basename(path) in direct | indirect]


def _is_named_check(path: str, launched: str) -> bool:
    return _NAMED_LIKE_A_CHECK.search(stem(path)) is not None and posixpath.basename(path) in launched


def _is_expectation(path: str, opened: set[str], proofs_files: set[str], patch: SplitPatch) -> bool:
    """Whether checks name this data file, and the project's code names neither it nor its folder."""
    name, folder = posixpath.basename(path), posixpath.basename(posixpath.dirname(path))
    if name in _LAUNCHERS or re.search(r"require|lock|^(pyproject|Cargo|go|setup|Pipfile)\b", name):
        return False

    def is_product(other: str) -> bool:
        return is_code(other) and not is_test(other) and posixpath.basename(other) not in proofs_files

    naming = _files_with(patch, name)
    if name not in opened and not any(is_code(other) and not is_product(other) for other in naming):
        return False
    words = [name, *(f"{quote}{folder}" for quote in "'\"/" if folder)]
    changed = [text_of(patch.changes[other].after) for other in patch.paths("fix") if is_product(other)]
    in_the_base = any(map(is_product, _files_with(patch, *words)))
    return not in_the_base and not any(word in text for word in words for text in changed)


def _files_with(patch: SplitPatch, *words: str) -> list[str]:
    patterns = [part for word in words for part in ("-e", word)]
    search = (f"--git-dir={os.devnull}", "grep", "--no-index", "-lzIF", *patterns)
    listing = private_git(patch.snapshot.root, *search, success=(0, 1))
    return listing.decode(errors="surrogateescape").split("\0")[:-1]
