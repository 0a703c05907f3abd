"""What the model is told, and may not do, while it has an old commit checked out.

The workspace reports no change to the project's files until the model is back, so none reaches the gate or the patch.
"""

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.tools.arguments import ToolError
from ctxagent.sandbox.workspace import Workspace

_MARK = "An old commit is checked out"


class OldCommits:
    def __init__(self, workspace: Workspace, gate: Gate) -> None:
        self._workspace = workspace
        self._gate = gate
        self._has_refused_submit = False
        last = next(reversed(gate.replies.values()), None)
        self._was_cut_short = last is not None and f"\n\n{_MARK} (" in last.text[last.output[1] :]

    def notes(self) -> list[str]:
        """The notes for the end of a reply."""
        notes = []
        if self._was_cut_short:
            self._was_cut_short = False
            notes.append(
                "The run was resumed in a new sandbox before this call. That put you back on `main`, with the changes "
                "that you had when you left it. Any bisection or stash is gone."
            )
        if old := self._workspace.old_commit:
            notes.append(
                f"{_MARK} ({old.id[:12]}). Nothing that you do to its files reaches the patch. "
                f"`{old.way_back}` leads back."
            )
        return notes

    def check_edit(self, path: str) -> None:
        if self._workspace.old_commit and not path.startswith("/"):
            raise ToolError(f"{path} was not edited. Go back first, or use `bash` to try something on this commit.")

    def check_submit(self) -> None:
        """Keep a run from ending while its fix may be in the stash. A patch that is there can be submitted."""
        if self._workspace.old_commit and not self._gate.tracker.patch() and not self._has_refused_submit:
            self._has_refused_submit = True
            raise ToolError("The patch is empty. Go back, make your fix or `git stash pop` it, and then submit.")
