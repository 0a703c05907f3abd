"""Following a sandbox's HEAD, to tell a look at an old commit from a change to the files.

A command can make git say anything here. That gains it nothing: changes that are put off stay out of the patch until
the gate has reviewed them.
"""

import os
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.git_folder import BRANCH
from ctxagent.sandbox.shell import Shell

_DETACHED = "HEAD"


class OldCommit(NamedTuple):
    """A commit that is checked out to be looked at, and the command that leads back from it."""

    id: str
    way_back: str


class _Position(NamedTuple):
    commit: str
    ref: str


class Head:
    """`base` is the commit that holds the snapshot's files. It and the commits made on it are home."""

    def __init__(self, shell: Shell, base: str) -> None:
        self._shell = shell
        self._base = base
        self._home = _Position(base, f"refs/heads/{BRANCH}")
        self._home_before: _Position | None = None
        self.old_commit: OldCommit | None = None

    async def update(self, *, files_changed: bool) -> None:
        """Find out where the last command left HEAD."""
        words = (await self._git("git rev-parse HEAD --symbolic-full-name HEAD")).split()
        now = _Position(*words) if len(words) == 2 and words[0].isalnum() else self._home
        self._home_before = None if self.old_commit else self._home
        # `git reset HEAD~` moves HEAD too, but leaves the files as they are.
        may_be_away = now.commit != self._home.commit and (files_changed or self.old_commit)
        self.old_commit = await self._as_old_commit(now) if may_be_away else None
        if not self.old_commit:
            self._home = now

    async def tracked(self) -> set[str]:
        return set((await self._git("git ls-tree -rz --name-only HEAD")).split("\0"))

    async def undo(self, paths: Iterable[str]) -> None:
        """Take back what the last command committed or staged, so that a refused `git revert` can be run again."""
        before, script = self._home_before, []
        if self.old_commit:
            return
        if before and before != self._home and before.ref == self._home.ref:
            script.append(f"git update-ref HEAD {before.commit}")
            self._home = before
        if names := " ".join(shlex.quote(path) for path in paths if not path.startswith("/")):
            reset = "git --literal-pathspecs reset -q --pathspec-from-file=- --pathspec-file-nul"
            script += [f"printf '%s\\0' {names} | {reset}", "git revert --quit", "git cherry-pick --quit"]
        await self._git("\n".join([*script, ":"]))

    async def _as_old_commit(self, now: _Position) -> OldCommit | None:
        home, precedes = self._home, "git merge-base --is-ancestor"
        facts = await self._git(f"""
            {{ {precedes} {self._base} HEAD || {precedes} {home.commit} HEAD; }} && echo home
            {precedes} HEAD {self._base} && echo ancestor
            [ -e .git/BISECT_START ] && echo bisecting""")
        is_on_own_branch = now.ref == home.ref != _DETACHED
        was_amended = is_on_own_branch and "ancestor" not in facts and not self.old_commit
        if "home" in facts or was_amended:
            return None
        if "bisecting" in facts:
            return OldCommit(now.commit, "git bisect reset")
        if is_on_own_branch:
            return OldCommit(now.commit, f"git reset --hard {home.commit[:12]}")
        name = home.commit[:12] if home.ref == _DETACHED else home.ref.removeprefix("refs/heads/")
        return OldCommit(now.commit, f"git checkout {shlex.quote(name)}")

    async def _git(self, script: str) -> str:
        """Run a script that may fail, as a command may have broken the repository."""
        return os.fsdecode(await self._shell.housekeep(f"cd {ROOT} 2>/dev/null && {{ {script}\n}} 2>/dev/null; :"))
