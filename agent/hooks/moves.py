"""Telling what a turn's checkout, pull, merge or rebase brought from what the agent wrote."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ctxagent.agent.gate.tracker import line_distance
from ctxagent.agent.hooks.turns import Turn
from ctxagent.sandbox.files import File
from ctxagent.sandbox.git import GitError, offline_git, succeeds
from ctxagent.sandbox.line_diff import merged
from ctxagent.sandbox.snapshot import Snapshot, snapshot_of_commit


class Move:
    """The `commits` from elsewhere that the turn has put under the working tree. Most turns have none."""

    def __init__(self, turn: Turn, stack: contextlib.ExitStack) -> None:
        project, start = Path(turn.baseline.project), turn.baseline.head

        def snapshot(commit: str) -> Snapshot:
            return stack.enter_context(contextlib.closing(snapshot_of_commit(project, commit)))

        self._kept_history = _is_ancestor(project, start, turn.now.head)
        found = _newest_earlier_commits(turn)
        self.commits = [each for each in found if not (self._kept_history and _is_ancestor(project, each, start))]
        self.start = snapshot(start)
        self.incoming = [snapshot(commit) for commit in self.commits]
        self._forks = [snapshot(_fork_point(project, start, commit)) for commit in self.commits]

    def before_the_agent(self, path: str, at_prompt: File | None, now: File | None) -> File | None:
        """Give the file as the move alone would have left it.

        Git does not record whether the user's work was carried along, so the outcome that is nearest to `now` counts.
        """
        if not self.commits:
            return at_prompt
        return min(self._outcomes(path, at_prompt), key=lambda file: line_distance(file, now))

    def _outcomes(self, path: str, at_prompt: File | None) -> Iterator[File | None]:
        joined = [at_prompt]
        for incoming, fork in zip(self.incoming, self._forks, strict=True):
            joined = [file for ours in joined for file in _joined(fork.read(path), ours, incoming.read(path))]
        yield from joined
        if not self._kept_history:  # The user's commits may have been left behind, or their uncommitted work too.
            for incoming in self.incoming:
                yield from _joined(self.start.read(path), at_prompt, incoming.read(path))
                yield incoming.read(path)


def _newest_earlier_commits(turn: Turn) -> list[str]:
    """List the newest commits under the working tree that the turn did not make itself."""
    baseline, head = turn.baseline, turn.now.head
    options = "--parents", f"--max-age={baseline.taken}", f"{baseline.head}..{head}"
    rows = [row.split() for row in offline_git(Path(baseline.project), "rev-list", *options).decode().splitlines()]
    made = {row[0] for row in rows}
    return list(dict.fromkeys(each for row in rows for each in row[1:] if each not in made)) if rows else [head]


def _is_ancestor(project: Path, commit: str, of: str) -> bool:
    return commit == of or succeeds(project, "merge-base", "--is-ancestor", commit, of)


def _fork_point(project: Path, start: str, commit: str) -> str:
    try:
        return offline_git(project, "merge-base", start, commit).decode().strip()
    except GitError:  # The histories are unrelated.
        return start


def _joined(base: File | None, ours: File | None, theirs: File | None) -> list[File | None]:
    """Merge two versions of a file. If they conflict, give both."""
    if base in (ours, theirs):
        return [theirs if base == ours else ours]
    if base and ours and theirs and base.is_text and ours.is_text and theirs.is_text:
        data = merged(base.data, ours.data, theirs.data)
        return [ours, theirs] if data is None else [File(data, ours.mode)]
    return [ours, theirs]
