"""Committing a patch as the user's `git commit` would, while their files, index and current branch stay as they are."""

import contextlib
import os
import secrets
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from ctxagent.agent.delivery.apply import apply_to
from ctxagent.agent.delivery.merge import Conflict
from ctxagent.common.diffs import touched_paths
from ctxagent.common.errors import InputError
from ctxagent.common.leases import lease_temporary
from ctxagent.sandbox.checkout import Checkout
from ctxagent.sandbox.files import File, Files, parents, read_file, write_file
from ctxagent.sandbox.git import GitError, blobs, place_in_repository, succeeds, user_git
from ctxagent.sandbox.snapshot import Snapshot

_SUBMODULE = 0o160000


class Committer:
    """Works on the checkout's commit through an index of its own. Paths are relative to the checkout's folder."""

    def __init__(self, checkout: Checkout) -> None:
        self._folder = checkout.folder
        self._parent = checkout.commit or "HEAD"
        self._top, self._prefix = place_in_repository(checkout.folder)
        self._git_dir = os.fsdecode(user_git(self._top, "rev-parse", "--absolute-git-dir")).removesuffix("\n")
        self._entries = blobs(user_git(self._folder, "ls-tree", "-rz", self._parent))
        self.submodules = sorted(path for path, (mode, _) in self._entries.items() if mode == _SUBMODULE)
        self._work = lease_temporary()
        self._env = {"GIT_INDEX_FILE": str(self._work.folder / "index")}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._work.discard()

    def try_committing(self) -> None:
        """Raise now if git could not make a commit, as when it cannot sign. Nothing is written to the repository."""
        (objects := self._work.folder / "objects").mkdir()
        env = {"GIT_OBJECT_DIRECTORY": str(objects)}
        try:
            self._commit_tree(user_git(self._top, "mktree", env=env).decode().strip(), [], b"Trial\n", env)
        except GitError as error:
            said = " ".join(str(error).split())
            raise InputError(f"git cannot commit with your settings ({said}). Mend that, or use --apply.") from None

    def hook(self, name: str) -> Path | None:
        found = user_git(self._top, "rev-parse", "--git-path", f"hooks/{name}")
        path = self._top / os.fsdecode(found).removesuffix("\n")
        return path if path.is_file() and os.access(path, os.X_OK) else None

    def patched_tree(self, patch: bytes, snapshot: Snapshot) -> tuple[str, dict[str, File | None]]:
        """The id of the commit's tree with the patch, and the files that the patch touches as they stand in it."""
        paths = touched_paths(patch)
        if inside := [path for path in paths if self._in_submodule(path)]:
            raise Conflict(f"{inside[0]} belongs to a submodule, which needs a commit of its own")
        if untracked := [path for path in paths if path in snapshot and path not in self._entries]:
            raise Conflict(f"the patch changes or moves {untracked[0]}, which you have not committed")
        # The patch is of checked-out files, whose line ends and filters may differ from what git stores.
        files = self._check_out(paths, "patched")
        apply_to(files / self._prefix, patch, lambda path: [snapshot.read(path)])
        patched = {path: read_file(files / self._prefix, path) for path in paths}
        return self._write_tree(files, patched), patched

    def files(self, paths: list[str]) -> dict[str, File | None]:
        """The commit's versions of these files, as a checkout would have them."""
        folder = self._check_out(paths, f"files-{secrets.token_hex(4)}") / self._prefix
        return {path: read_file(folder, path) for path in paths}

    def tree_with(self, wanted: Files) -> str | None:
        """The id of the commit's tree with these files in it. None if it has them all already."""
        present = self.files(list(wanted))
        differing = {path: file for path, file in wanted.items() if file != present[path]}
        files = self._check_out([], "wanted")
        for path, file in differing.items():
            if file:
                write_file(files / self._prefix / path, file)
        return self._write_tree(files, differing) if differing else None

    def uncommitted(self, snapshot: Snapshot) -> dict[str, File | None]:
        """The commit's own version of each file that the run saw otherwise. None for a file that the commit lacks."""
        seen = snapshot.blobs
        suspects = [path for path in {**seen, **self._entries} if seen.get(path) != self._entries.get(path)]
        suspects = [path for path in suspects if not self._in_submodule(path)]
        return {path: file for path, file in self.files(suspects).items() if file != snapshot.read(path)}

    def submodules_differ(self) -> bool:
        """Whether a submodule holds anything but what the commit names."""
        compare = ("--literal-pathspecs", "diff-index", "--quiet", "--ignore-submodules=untracked", self._parent, "--")
        return bool(self.submodules) and not succeeds(self._folder, *compare, *self.submodules)

    def commit(self, tree: str, message: str, branch: str | None) -> str:
        """Make the commit, and a new `branch` at it if one is named. Returns the commit's id."""
        (file := self._work.folder / "COMMIT_EDITMSG").write_text(message, encoding="utf-8")
        # These hooks run in the user's own files, so nothing that the model wrote can run with them.
        for name, more in (("prepare-commit-msg", ["message"]), ("commit-msg", [])):
            if hook := self.hook(name):
                command = ["sh", "-c", '"$@" 2>&1', "hook", str(hook.resolve()), str(file), *more]
                done = subprocess.run(command, cwd=self._top, stdin=subprocess.DEVNULL, capture_output=True)
                if done.returncode:
                    raise InputError(f"your {name} hook refused it: {done.stdout.decode(errors='replace')[-500:]}")
        tidy = user_git(self._top, "stripspace", stdin=file.read_bytes())
        commit = self._commit_tree(tree, ["-p", self._parent], tidy, {})
        if branch:
            user_git(self._top, "branch", "--", branch, commit)
        return commit

    def _write_tree(self, files: Path, changed: Files) -> str:
        self._on_paths(files, ("update-index", "--force-remove"), (path for path in changed if not changed[path]))
        self._on_paths(files, ("update-index", "--add", "--replace"), (path for path in changed if changed[path]))
        return user_git(self._top, "write-tree", env=self._env).decode().strip()

    def _commit_tree(self, tree: str, options: list[str], message: bytes, env: dict[str, str]) -> str:
        for role in ("AUTHOR", "COMMITTER"):
            if not succeeds(self._top, "var", f"GIT_{role}_IDENT"):
                env = env | {f"GIT_{role}_NAME": "ctxagent", f"GIT_{role}_EMAIL": "ctxagent@localhost"}
        with contextlib.suppress(GitError):  # Unlike `git commit`, `commit-tree` does not read this setting.
            if user_git(self._top, "config", "--type=bool", "commit.gpgSign").strip() == b"true":
                options = [*options, "--gpg-sign"]
        command = ("-c", "i18n.commitEncoding=UTF-8", "commit-tree", tree, *options)
        return user_git(self._top, *command, stdin=message, env=env).decode().strip()

    def _check_out(self, paths: list[str], name: str) -> Path:
        """Write the commit's versions of `paths` into a new folder that stands for the repository's root."""
        files = self._work.folder / name
        (files / self._prefix).mkdir(parents=True)
        user_git(self._top, "read-tree", self._parent, env=self._env)
        self._on_paths(files, ("checkout-index",), (path for path in paths if path in self._entries))
        return files

    def _on_paths(self, files: Path, command: tuple[str, ...], paths: Iterable[str]) -> None:
        listing = b"".join(os.fsencode(self._prefix + path) + b"\0" for path in paths)
        place = (f"--git-dir={self._git_dir}", "--work-tree=.")
        user_git(files, *place, *command, "-z", "--stdin", stdin=listing, env=self._env)

    def _in_submodule(self, path: str) -> bool:
        return any(place in self.submodules for place in (path, *parents(path)))
