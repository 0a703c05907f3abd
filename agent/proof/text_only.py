"""Catching a proof that reads the changed text and does not run it."""

import posixpath
import re
from collections.abc import Iterator

from ctxagent.agent.proof.paths import suffix
from ctxagent.agent.proof.split import SplitPatch
from ctxagent.common import shell_text
from ctxagent.sandbox.files import File

_READERS = frozenset(
    {"grep", "egrep", "fgrep", "rg", "ag", "diff", "cmp", "cat", "tac", "head", "tail", "sed", "awk", "nl", "wc"}
    | {"git", "find", "ls", "stat", "od", "xxd", "strings", "jq", "md5sum", "sha1sum", "sha256sum", "cksum"}
)
_GLUE = frozenset(
    {"cd", "echo", "printf", "true", "false", ":", "exit", "test", "[", "[[", "set", "sort", "uniq", "cut", "tr"}
    | {"tee", "for", "export"}
)
_READS_A_FILE = re.compile(r"\bopen\(|read_text|read_bytes|readFile|ReadFile|read_to_string|File\.read")
_READS_EVERYWHERE = re.compile(r"getsource|\bgrep\b[^|;&\n]* -\w*[rR]|\brg |\bgit (grep|diff|status)")
COMMENT_MARKS = {
    **dict.fromkeys((".py", ".rb", ".sh", ".pl", ".r"), b"# "),
    **dict.fromkeys((".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".go", ".rs", ".java", ".kt", ".cs"), b"// "),
    **dict.fromkeys((".c", ".h", ".cc", ".cpp", ".hpp"), b"// "),
}


def runs_no_program(command: str) -> bool:
    """Whether a command certainly only reads text. One that may run more than it shows is left to the forks."""
    programs = {posixpath.basename(words[0]) for words in shell_text.simple_commands(command)}
    return programs <= _READERS | _GLUE and not re.search(r"\$\(|`|-exec|system\(", command)


def decoys(patch: SplitPatch, scripts: str) -> Iterator[dict[str, File]]:
    """Stand-ins for the fix that hold its text but cannot work. A real proof fails on each.

    They are tried only on a proof that visibly reads a changed file: one that expects an error passes on broken code.
    """
    code = {path: file for path, file in patch.written.items() if suffix(path) in COMMENT_MARKS}
    if not code or not _reads_any(scripts, list(code)):
        return
    yield {path: File(b")(} not code\n" + file.data, file.mode) for path, file in code.items()}
    commented = {}
    for path, file in code.items():
        original = patch.changes[path].before
        remarks = b"".join(
            b"\n" + COMMENT_MARKS[suffix(path)] + line.rstrip().encode() for line in patch.added_lines(path)
        )
        commented[path] = File((original.data if original else b"") + remarks + b"\n", file.mode)
    yield commented


def _reads_any(scripts: str, paths: list[str]) -> bool:
    names = {posixpath.basename(path) for path in paths}
    if _READS_EVERYWHERE.search(scripts):
        return True
    if _READS_A_FILE.search(scripts) and ("__file__" in scripts or names & shell_text.file_names(scripts)):
        return True
    for line in scripts.split("\n"):
        # Quotes are dropped to see into `bash -c "..."` and `os.system("...")`.
        for words in shell_text.simple_commands(re.sub(r"""['"]""", " ", line)) + shell_text.simple_commands(line):
            if not _READERS.isdisjoint(words) and not names.isdisjoint(map(posixpath.basename, words)):
                return True
    return False
