"""The instructions that a repository holds for coding agents, read from the snapshot as text for the model."""

import codecs
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ctxagent.common.terminal import plain_text
from ctxagent.common.text import printable
from ctxagent.sandbox.files import SYMLINK, File, parents
from ctxagent.sandbox.snapshot import Snapshot

_NAMES = ("AGENTS.md", "CLAUDE.md")
_NAMES_AT_THE_ROOT = (*_NAMES, ".claude/CLAUDE.md", ".github/copilot-instructions.md")
_MOST_LINKS = 8
# What could pass for the end of the text, or for another part of the conversation.
_MARKER = re.compile(r"(?im)^(?=\s*\[(?:end of |issue\]|instructions |o\d+\]))")


@dataclass(frozen=True)
class Instructions:
    """Each text is cut to `max_chars`, and `hide` takes the secrets out of it."""

    snapshot: Snapshot
    max_chars: int
    hide: Callable[[str], str]

    def at_the_root(self) -> str | None:
        """Return the repository's own instructions, marked off as such."""
        path = self._first_of(_NAMES_AT_THE_ROOT)
        return path and self.quoted(path)

    def nested_over(self, paths: Iterable[str]) -> list[str]:
        """Name the files of instructions in the sub-folders that are, or that hold, these paths. The outer go first."""
        inside = (path for path in paths if path and not path.startswith("/"))
        folders = {folder for path in inside for folder in (path, *parents(path))}
        found = (self._first_of(f"{folder}/{name}" for name in _NAMES) for folder in sorted(folders))
        return [path for path in found if path and path != self._first_of(_NAMES_AT_THE_ROOT)]

    def quoted(self, path: str, share: int = 1) -> str:
        """Write a file's text between two marks. Past a `share`th of the limit it is cut, and says where."""
        text = self._text(path)
        kept = _start_of(text, self.max_chars // share)
        scope = "" if path in _NAMES_AT_THE_ROOT else f", for files in {posixpath.dirname(path)}/"
        line = kept.count("\n") + 1
        rest = f"The file goes on at line {line}." if kept != text else ""
        parts = [f"[instructions from {path}{scope}]", _MARKER.sub(r"\\", self.hide(kept).strip()), rest]
        return printable("\n".join([*filter(None, parts), "[end of instructions]"]))

    def _first_of(self, paths: Iterable[str]) -> str | None:
        return next((path for path in paths if self._text(path).strip()), None)

    def _text(self, path: str) -> str:
        file = self._follow(path)
        data = file.read(0, 4 * self.max_chars + 8) if file else b""
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = data.decode(encoding, errors="replace")
        return "" if "\0" in text else plain_text(re.sub(r"\r\n?", "\n", text))

    def _follow(self, path: str) -> File | None:
        """Follow links by the snapshot's own list of paths, so that none can lead out of it."""
        for _ in range(_MOST_LINKS):
            file = self.snapshot.read(path)
            if file is None or file.mode != SYMLINK:
                return file
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), file.data.decode(errors="replace")))
        return None


def _start_of(text: str, max_chars: int) -> str:
    """Cut at a line's end, or else between words, and never inside a key. Half of a secret could not be hidden."""
    if len(text) <= max_chars:
        return text
    kept = text[: text.rfind("\n", max_chars // 2, max_chars) + 1 or text.rfind(" ", 0, max_chars) + 1]
    key = kept.rfind("-----BEGIN")
    return kept[:key] if key > kept.rfind("-----END") else kept
