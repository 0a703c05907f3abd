"""Following a run's edits: which calls write the fix or an earlier try at it, and where later output shows them."""

import posixpath
import re

from ctxagent.evals.importing.record import Action
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.masking import PATCH_MASKED, SHORTEST_PATCH_LINE, code_in, squeezed

# A new line of this many characters is in a command only because the command writes it.
_TELLING_LINE = 24

_WRITES = re.compile(
    r"\b(?:sed|perl|awk)\b[^|;&\n]{0,80}? (?:-[a-zA-Z]*i|--in-place)|\b(?:ed|ex) -s|\bfileinput\b|writeFile"
    r"""|\.write(?:lines|_text|_bytes)?\(|\bopen\([^\n]{0,200}["'][wa]\+?["']|\n@@ |\*\*\* Update File"""
)
_WRITTEN_TO = re.compile(r"(?:>|\btee (?:-a )?|\b(?:mv|cp) (?:-\w+ )?\S+ ) ?(\S+)")
_APPLIES_A_PATCH = re.compile(r"git apply|patch (?:-p|<)")
_RUNS_CODE = re.compile(r"\b(?:python[\d.]*|pytest|tox|make|npm|node|cargo|go)\s")
_EDITOR_VERBS = {"create", "str_replace", "insert", "undo_edit"}


class Edits:
    """Give it the run's calls in their order."""

    def __init__(self, fix: Fix) -> None:
        self._names = {posixpath.basename(path) for path in fix.paths}
        new = [squeezed(line) for line in fix.new_lines() if not line.startswith(("import ", "from "))]
        self._telling = [line for line in new if len(line) >= _TELLING_LINE]
        self._site = {code for line in fix.lines("+- ") if len(code := squeezed(line)) >= SHORTEST_PATCH_LINE}
        self._edited: set[str] = set()
        self._written = ""
        self._seen: list[str] = []

    @property
    def have_begun(self) -> bool:
        return bool(self._edited)

    def take(self, action: Action) -> bool:
        """Whether this call is an edit."""
        typed = action.typed
        named = {name for name in self._names if name in typed}
        if not self._is_edit(action, typed, named):
            return False
        self._edited |= named or self._names
        self._written += squeezed(typed)
        return True

    def hidden_in(self, output: str, action: Action) -> str:
        """A view of the edited place goes whole: what is left between masks would still show the patch's shape."""
        if not self._edited:
            self._seen.append(output)
            return output
        lines, typed = output.split("\n"), action.typed
        codes = [code_in(line) for line in lines]
        written = {code for code in codes if len(code) >= SHORTEST_PATCH_LINE and code in self._written}
        is_view = any(name in typed for name in self._edited) and not _RUNS_CODE.search(typed)
        if is_view and (written or not self._site.isdisjoint(codes)):
            return PATCH_MASKED
        if written:
            self._seen = [squeezed("\n".join(self._seen))]
            written = {code for code in written if code not in self._seen[0]}
        return "\n".join(PATCH_MASKED if code in written else line for line, code in zip(lines, codes, strict=True))

    def _is_edit(self, action: Action, typed: str, named: set[str]) -> bool:
        if action.edits or _APPLIES_A_PATCH.search(typed):
            return True
        words = [action.tool, *str(action.arguments.get("command", "")).split(None, 2)[:2]]
        if {"edit", "insert", "write"}.intersection(words[:2]):
            # SWE-agent's editor works on the open file, which only its reply names.
            if named or any(name in (action.output or "") for name in self._names):
                return True
        elif named:
            targets = {posixpath.basename(path.strip("\"';")) for path in _WRITTEN_TO.findall(typed)}
            if _EDITOR_VERBS.intersection(words) or targets & named or _WRITES.search(typed):
                return True
        tight = squeezed(typed)
        return any(line in tight for line in self._telling)
