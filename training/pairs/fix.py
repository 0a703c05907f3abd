"""The part of a patch that fixes the issue: where it lies, what it changes, and how it reads as an answer."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.diffs import read_hunks
from ctxagent.common.digests import digest_of_value
from ctxagent.common.text import encodable
from ctxagent.evals.importing.record import LoggedRun

_MODIFIERS = r"(?:(?:export|default|public|private|protected|static|final|abstract|async|pub(?:\(\w+\))?|unsafe) )*"
_DEFINITION = re.compile(
    rf"(\s*){_MODIFIERS}(?:c?p?def|class|function\*?|fn|func(?: \([^)]*\))?|struct|impl|trait|interface|module) (\w+)"
)
_C_FUNCTION = re.compile(r"()(?:[\w:<>,*&]+ +)+[*&]*([\w:~]+)\(")


@dataclass
class FixHunk:
    """One hunk of a fix. `heading` is the unindented line that git found above it. `lines` keep their marks."""

    path: str
    heading: str
    is_new_file: bool
    lines: list[str]

    def scopes(self) -> Iterator[str]:
        """The class or function around each change, and `Class.method` too where the hunk shows the method."""
        named = _DEFINITION.match(self.heading) or _C_FUNCTION.match(self.heading)
        outer, inner = named[2] if named else "", ""
        for line in self.lines:
            mark, text = line[0], line[1:]
            defined = _DEFINITION.match(text) or _C_FUNCTION.match(text)
            if defined and mark != "+":
                outer, inner = (outer, defined[2]) if defined[1] else (defined[2], "")
            elif mark == " " and re.match(r"\w+ *=|import |from ", text):
                outer, inner = "", ""
            if mark != " " and text.strip():
                yield from filter(None, (outer, inner and f"{outer}.{inner}"))

    def trimmed(self, context: int) -> list[str]:
        """Return the lines, with at most `context` unchanged ones on either side of a change."""
        changed = [index for index, line in enumerate(self.lines) if line[0] != " "]
        near = {index + offset for index in changed for offset in range(-context, context + 1)}
        return [line for index, line in enumerate(self.lines) if index in near and line.strip()]


@dataclass(frozen=True)
class Fix:
    hunks: list[FixHunk]

    @classmethod
    def of(cls, patch: str) -> "Fix":
        """Read a patch without its tests, and without new files if others change: those are mostly leftover scripts."""
        hunks = [FixHunk(h.path, h.heading, h.is_new_file, h.lines) for h in read_hunks(patch) if not is_test(h.path)]
        hunks = [hunk for hunk in hunks if any(line[0] != " " and line[1:].strip() for line in hunk.lines)]
        return cls([hunk for hunk in hunks if not hunk.is_new_file] or hunks)

    @classmethod
    def of_run(cls, run: LoggedRun) -> "Fix":
        """Read a run's fix, without files that no call names: some harnesses hand in their image's own changes."""
        hunks, typed = cls.of(encodable(run.patch)).hunks, "\n".join(action.typed for action in run.actions)
        own = [hunk for hunk in hunks if posixpath.basename(hunk.path) in typed or run.format == "ctxagent"]
        return cls(own or hunks)

    @property
    def paths(self) -> list[str]:
        return sorted({hunk.path for hunk in self.hunks})

    @property
    def functions(self) -> list[str]:
        """The functions and classes that it changes, as `path::name`."""
        return sorted({f"{hunk.path}::{scope}" for hunk in self.hunks for scope in hunk.scopes()})

    @property
    def digest(self) -> str:
        """The same for two patches that make the same changes, spacing aside."""
        changes = ["".join(line.split()) for hunk in self.hunks for line in hunk.trimmed(0)]
        return digest_of_value((self.paths, changes), 16)

    def lines(self, marks: str) -> list[str]:
        """List the lines with one of `marks` ("+", "-" and " "), stripped and without blank ones."""
        return [text for h in self.hunks for line in h.lines if line[0] in marks and (text := line[1:].strip())]

    def new_lines(self) -> list[str]:
        """The added lines, less those that are only moved or indented: a run saw these before it fixed anything."""
        old = set(self.lines("- "))
        return [line for line in self.lines("+") if line not in old]

    def as_answers(self) -> Iterator[str]:
        """Ever shorter forms, each with every changed line. None has line numbers, which a view would match."""
        for context in (3, 1):
            parts, path = [], ""
            for hunk in self.hunks:
                parts += [f"--- a/{hunk.path}", f"+++ b/{hunk.path}"] if hunk.path != path else []
                parts += [f"@@ {hunk.heading}".rstrip(), *hunk.trimmed(context)]
                path = hunk.path
            yield "\n".join(parts)
        yield "\n".join(f"{line[0]} {line[1:].strip()}" for hunk in self.hunks for line in hunk.trimmed(0))
