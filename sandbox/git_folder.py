"""The `.git` of a sandbox: a snapshot's files as its last commit, after the history that may be shown.

Packing a long history takes much longer than a sandbox takes to start, so it goes on while the model begins to read.
"""

import asyncio
import contextlib
import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from ctxagent.common import shell_text
from ctxagent.common.digests import digest_of_value
from ctxagent.common.events import Notice
from ctxagent.common.files import write_atomically
from ctxagent.common.leases import lease_temporary, publish
from ctxagent.common.text import shortened
from ctxagent.sandbox.by_products import ALWAYS_IGNORED
from ctxagent.sandbox.copying import Blob
from ctxagent.sandbox.files import SYMLINK, parents
from ctxagent.sandbox.git import GITLINK, BackgroundJob, GitError, blobs, new_git_folder, private_git, quoted_path
from ctxagent.sandbox.history import History, add_history

BRANCH = "main"

_VERSION = 1  # Part of the cache's key.
_ONLY_COMMIT = b"The repository as the issue found it"
_LAST_COMMIT = b"The checkout's uncommitted changes, as the issue found them"
_FIXED_TIME = 1_700_000_000
_CHUNK_BYTES = 1 << 20
_PATIENCE_SECONDS = 0.5
_FILE_CLOCK_LAG = 0.05
_CONFIG = """\
[core]
# Inodes and change times differ in a sandbox, which would make git read every file again.
checkStat = minimal
trustctime = false
logAllRefUpdates = false
[user]
name = agent
email = agent@localhost
[gc]
auto = 0
[maintenance]
auto = false
"""
_TEXT_TOOLS = frozenset(
    {"cat", "head", "tail", "nl", "wc", "grep", "egrep", "fgrep", "sed", "ls", "find", "tree", "sort", "uniq", "cut"}
    | {"tr", "echo", "printf", "cd", "pwd", "true", "false", ":"}
)
_MAY_RUN_MORE = re.compile(r"git|[$`]|-exec|-ok")


class Built(NamedTuple):
    """`folder` is a whole `.git`, whose branch is at `head`. `warning` says why it lacks the history.

    `secrets` are the values in the history's files of credentials.
    """

    folder: Path
    head: str
    secrets: list[str]
    warning: str | None


def may_use_git(command: str) -> bool:
    """Whether a command could run git or read its folder. Only one that plainly handles text alone could not."""
    programs = {words[0] for words in shell_text.simple_commands(command)}
    return not programs <= _TEXT_TOOLS or _MAY_RUN_MORE.search(command) is not None


class GitFolder:
    """Builds the `.git` for the files at `tree` once, in the snapshot's cached folder.

    It appears as `git` inside `place`, which exists from the start so that a sandbox can mount it.
    """

    def __init__(
        self,
        tree: Path,
        files: Mapping[str, Blob],
        history: History | None,
        listener: Callable[[Notice], None],
    ) -> None:
        self.history = history
        self.key = digest_of_value((_VERSION, history), 16)
        self.place = tree.with_name(f"git-{self.key}")
        self.place.mkdir(exist_ok=True)
        self._tree = tree
        self._files = files
        self._listener = listener
        self._job: BackgroundJob[Built] | None = None
        self._has_warned = False
        self._before_any_edit = int(time.time() - _FILE_CLOCK_LAG)

    def start(self) -> Future[Built]:
        """Begin to build it in the background, unless that has begun."""
        self._job = self._job or BackgroundJob(self._load_or_build)
        return self._job.result

    async def built(self) -> Built:
        if not (future := self.start()).done():
            waiting = asyncio.wrap_future(future)
            waiting.add_done_callback(lambda done: done.exception())  # A waiter that is cancelled never asks.
            if not (await asyncio.wait([waiting], timeout=_PATIENCE_SECONDS))[0]:
                self._listener(Notice("Preparing the git history", transient=True))
                await asyncio.wait([waiting])
                self._listener(Notice("Working", transient=True))
        built = future.result()
        if built.warning and not self._has_warned:
            self._has_warned = True
            self._listener(Notice(f"Warning: {built.warning}"))
        return built

    def close(self) -> None:
        if self._job:
            self._job.stop()

    def _load_or_build(self) -> Built:
        # The facts lie beside `place`, where no sandbox sees them.
        folder, facts = self.place / "git", self.place.with_suffix(".json")
        if not folder.exists():
            try:
                self._build(folder, facts, self.history, None)
            except GitError as error:
                if not self.history:
                    raise
                said = shortened(" ".join(str(error).split()), 300)
                warning = f"The model gets no git history, because git could not read it ({said}). Run `git fsck`."
                self._build(folder, facts, None, warning)
        return Built(folder, *json.loads(facts.read_text()))

    def _build(self, target: Path, facts: Path, history: History | None, warning: str | None) -> None:
        building = lease_temporary()
        try:
            folder = new_git_folder(building.folder, like=history.commit if history else "", branch=BRANCH)
            parent, secrets = add_history(history, folder) if history else (None, [])
            head, submodules = _commit_files(folder, self._tree, self._files, parent)
            (folder / "refs/heads" / BRANCH).write_text(f"{head}\n")
            (folder / "info").mkdir()
            # Git must give back exactly these bytes, whatever the project's .gitattributes say.
            (folder / "info/attributes").write_text("* -text -filter -ident -working-tree-encoding\n")
            (folder / "info/exclude").write_text("\n".join(ALWAYS_IGNORED) + "\n")
            config = (folder / "config").read_text().replace("bare = true", "bare = false")
            (folder / "config").write_text(config + _CONFIG)
            _write_index(folder, self._tree, submodules)
            # Git goes by size and whole seconds, except for files as new as the index. An edit may have come first.
            os.utime(folder / "index", (self._before_any_edit,) * 2)
            write_atomically(facts, json.dumps([head, secrets, warning]).encode())
        except BaseException:
            building.discard()
            raise
        publish(building, target).release()


def _commit_files(folder: Path, tree: Path, files: Mapping[str, Blob], parent: str | None) -> tuple[str, list[str]]:
    """Commit what differs from `parent`, if anything does. Returns the commit that holds the files, and its submodules.

    A submodule stays a link, so that its files stay where they are when an old commit is checked out.
    """
    committed = blobs(private_git(folder, "ls-tree", "-rz", parent)) if parent else {}
    submodules = {path for path, (mode, _) in committed.items() if mode == GITLINK and path not in files}
    removed = sorted(committed.keys() - files.keys() - submodules)
    changed = [path for path, blob in files.items() if committed.get(path) != blob]
    changed = [path for path in changed if not submodules or submodules.isdisjoint(parents(path))]
    if parent and not removed and not changed:
        return parent, sorted(submodules)
    # No clock goes into the commit, so that the same files get the same id when a run is verified.
    date = int(private_git(folder, "log", "-1", "--format=%ct", parent).strip() or 0) if parent else _FIXED_TIME
    message = _LAST_COMMIT if parent else _ONLY_COMMIT

    def stream() -> Iterator[bytes]:
        yield b"commit refs/heads/%s\ncommitter ctxagent <ctxagent@localhost> %d +0000\n" % (BRANCH.encode(), date)
        yield b"data %d\n%s\n" % (len(message), message)
        yield b"from %s\n" % parent.encode() if parent else b""
        yield from (b"D %s\n" % quoted_path(path) for path in removed)
        for path in changed:
            yield from _inline_file(tree, path, files[path][0])

    # With git's usual limit, so that a run of format 1 finds the same object files when it is replayed.
    settings = ("-c", "core.compression=0", "-c", "fastimport.unpackLimit=100")
    private_git(folder, *settings, "fast-import", "--quiet", "--depth=0", stdin=stream())
    names = ["HEAD", "HEAD^{tree}", f"{parent or 'HEAD'}^{{tree}}"]
    head, new_tree, old_tree = private_git(folder, "rev-parse", *names).decode().split()
    # Under SHA-256 every file seemed changed, since `files` holds SHA-1 ids.
    return parent if parent and new_tree == old_tree else head, sorted(submodules)


def _inline_file(tree: Path, path: str, mode: int) -> Iterator[bytes]:
    size = os.lstat(place := posixpath.join(tree, path)).st_size
    yield b"M %o inline %s\ndata %d\n" % (mode, quoted_path(path), size)
    if mode == SYMLINK:
        yield os.fsencode(os.readlink(place))
        return
    with open(place, "rb", buffering=0) as file:
        while chunk := file.read(min(size, _CHUNK_BYTES)):
            yield chunk


def _write_index(folder: Path, tree: Path, submodules: list[str]) -> None:
    """Record each file's size and time, or git would read them all again in every sandbox."""
    git = (f"--git-dir={folder}", "--work-tree=.")
    private_git(tree, *git, "read-tree", "HEAD")
    if absent := b"".join(os.fsencode(path) + b"\0" for path in submodules if not (tree / path).exists()):
        private_git(tree, *git, "update-index", "--skip-worktree", "-z", "--stdin", stdin=absent)
    with contextlib.suppress(GitError):  # Without the times it is slower, and still right.
        private_git(tree, *git, "update-index", "-q", "--refresh")
