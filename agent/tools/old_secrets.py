"""Hiding the credentials that only the git history holds.

A password in a committed file is shown, since a fix may need it. One that was removed is of no use to a fix, and was
often removed because it is real.
"""

import os
import re
from collections.abc import Iterable

from ctxagent.agent.gate.gate import Gate
from ctxagent.common.redaction import shapes
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.redaction.values import is_secret
from ctxagent.sandbox.git import private_git
from ctxagent.sandbox.snapshot import Snapshot

_USES_GIT = re.compile(r"\bgit")


class OldSecrets:
    """Watches all replies after the first use of git, since a file can carry old text into any later one."""

    def __init__(self, snapshot: Snapshot, gate: Gate) -> None:
        self._snapshot = snapshot
        self._gate = gate
        self._own_words: list[str] = []
        self._is_watching = False
        self._judged: set[str] = set()
        self._redactor = Redactor()
        for reply in gate.replies.values():
            self.note(reply.command or "")

    def note(self, own_words: str) -> None:
        """Take in what the model wrote in a call, which is no secret to it."""
        if self._snapshot.git.history:
            self._own_words.append(own_words)
            self._is_watching = self._is_watching or _USES_GIT.search(own_words) is not None

    def hide(self, text: str) -> str:
        if not self._is_watching:
            return text
        if found := self._credentials_in(text) - self._judged:
            self._judged |= found
            shown = [*self._own_words, *(reply.text for reply in self._gate.replies.values())]
            unseen = {value for value in found if not any(value in earlier for earlier in shown)}
            self._redactor = Redactor([*self._redactor.values, *unseen - self._held_by_files(unseen)])
        return self._redactor.for_model(text) if self._redactor.values else text

    def _credentials_in(self, text: str) -> set[str]:
        spans = (*shapes.json_web_tokens(text), *shapes.request_credentials(text), *shapes.labelled_values(text))
        # A diff puts a mark before each line of a key, and `+` is also one of a key's own characters.
        key_lines = shapes.private_key_lines(re.sub(r"(?m)^[+-](?=-{5}[A-Z]|[^-])", "", text))
        known = (value for value in self._snapshot.git.start().result().secrets if value in text)
        values = {*(text[start:end] for start, end in spans), *key_lines, *known}
        return {value for value in values if is_secret(value) and "\n" not in value}

    def _held_by_files(self, values: Iterable[str]) -> set[str]:
        if not (patterns := "\n".join(values).encode(errors="replace")):
            return set()
        search = ("grep", "--no-index", "--text", "--fixed-strings", "--only-matching", "-h", "-f", "-")
        found = private_git(self._snapshot.root, f"--git-dir={os.devnull}", *search, stdin=patterns, success=(0, 1))
        return set(found.decode(errors="replace").split("\n"))
