"""An ended attempt, taken apart into its fix and its proof."""

import ast
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent import shell_text
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.forks import is_test
from ctxagent.agent.proof.machinery import disarms_tests, is_test_machinery
from ctxagent.agent.proof.prove import forks_of
from ctxagent.agent.result import Result
from ctxagent.sandbox.files import Change, File, Files, parents


@dataclass(frozen=True, eq=False)
class Entrant:
    number: int
    result: Result
    gate: Gate

    @property
    def command(self) -> str | None:
        """Only a proof that held is known to fail on the bug, so no other is put to the rivals."""
        return self.result.proof.command if self.result.status == "proven" and self.result.proof else None

    @cached_property
    def proof_files(self) -> Files:
        """The scratch files and the changes to tests with which the proof held."""
        return forks_of(self.gate, self.result.proof.source).shared if self.result.proof else {}

    @cached_property
    def fix(self) -> list[Change]:
        """The patch without its tests, unless that leaves nothing."""
        patch = self.gate.ledger.patch()
        return [c for c in patch if not is_test(c.path) and c.path not in self.proof_files] or patch

    @cached_property
    def identity(self) -> Hashable:
        """Equal for fixes that differ in nothing, or only in the comments and layout of Python files."""
        return frozenset((change.path, _meaning(change)) for change in self.fix)

    @cached_property
    def cuts_tests(self) -> bool:
        ledger = self.gate.ledger
        tests = [change.path for change in ledger.patch() if is_test(change.path)]
        return any(set(ledger.versions(path)[0].lines) - set(ledger.current(path).lines) for path in tests)

    @cached_property
    def disarms_tests(self) -> bool:
        lines = ((change.path, line) for change in self.fix for line in self.gate.ledger.current(change.path).lines)
        return any(line.origin and disarms_tests(path, line.text) for path, line in lines)

    def facing(self, rival: "Entrant") -> Files:
        """The files with which this attempt's proof runs on the fix of `rival`, who has no say in what the proof is.

        Of the tests, their runner's settings and the files that the command names, the rival's changes are left out,
        except where this attempt's fix lies too: the bug may be there.
        """
        folders = self.gate.ledger.snapshot.folders
        named, own = shell_text.words(self.command or ""), {change.path for change in self.fix}
        taken = {place for path in self.proof_files for place in (path, *parents(path))}

        def belongs_to_proof(path: str) -> bool:
            replaces_tests = path in folders and is_test(f"{path}/")
            guarded = path in named or f"./{path}" in named or f"/testbed/{path}" in named
            return (
                path in taken or replaces_tests or (path not in own and (guarded or is_test_machinery(path, folders)))
            )

        return {c.path: c.after for c in rival.fix if not belongs_to_proof(c.path)} | dict(self.proof_files)


def _meaning(change: Change) -> Hashable:
    tree = _syntax_tree(change.after) if change.path.endswith(".py") else None
    # Where the tree has not changed, the fix is in the comments or the layout.
    return (change.after.mode, tree) if change.after and tree and tree != _syntax_tree(change.before) else change.after


def _syntax_tree(file: File | None) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.dump(ast.parse(file.data)) if file else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
