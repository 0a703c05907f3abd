"""Telling text that the model typed from text that a program worked out."""

import re
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent import shell_text
from ctxagent.agent.gate.shown import ShownLine

_STRING = r"""[fbr]?\\?(?P<quote>['"`]{3}|['"`])(?P<text>.{1,2000}?)\\?(?P=quote)"""
_PRINTED = re.compile(rf"\b(?:print\w*!?|log|error|warn\w*|info|puts|write\w*|Print\w*)\s*\(?\s*{_STRING}", re.DOTALL)
_ASSIGNED = re.compile(rf"(?<![=!<>])=\s*{_STRING}")
_RAISED = re.compile(r"(E\s+|[\w.]*(Error|Exception|Warning)\b)")
_SHORTEST_FRAGMENT = 8


@dataclass
class OwnWords:
    """A command, or the new text of an edit."""

    text: str

    def repeated_by(self, line: ShownLine, fragment: str) -> bool:
        """Whether `fragment`, quoted from `line`, says no more than these words do."""
        if not self._lines.isdisjoint(map(_squash, line.readings)):
            return True
        squashed = _squash(fragment)
        if len(squashed) < _SHORTEST_FRAGMENT or _RAISED.match(line.raw):
            return False
        return any(squashed in printed for printed in self._printed)

    @cached_property
    def _printed(self) -> set[str]:
        """Literal text in a position to be printed. The arguments of other calls are inputs, and stay citable."""
        texts = [found["text"] for found in _PRINTED.finditer(self.text)]
        texts += [found["text"] for found in _ASSIGNED.finditer(self.text) if len(found["text"].split()) > 2]
        texts += re.findall(r"<<<\s*(.+)", self.text)
        # Line by line as well, for the scripts inside a here-document.
        for part in [self.text, *self.text.split("\n")] if re.search("echo|printf|yes", self.text) else []:
            for program, *arguments in shell_text.simple_commands(part):
                if program in ("echo", "printf", "yes"):
                    said = re.sub(r"^-\w+ |\s\d?>.*", "", " ".join(arguments), flags=re.DOTALL)
                    texts += [said, *arguments]
        return {_squash(line) for text in texts for line in re.split(r"\n|\\n", text)} - {""}

    @cached_property
    def _lines(self) -> set[str]:
        return self._printed | set(map(_squash, self.text.split("\n"))) - {""}


def _squash(text: str) -> str:
    return re.sub(r"""\\[nt]|[\s'"\\]""", "", text)
