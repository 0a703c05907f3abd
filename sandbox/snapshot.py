"""A frozen copy of a repository's unignored files, as a git repository of one commit.

Sandboxes are built from it and never from the checkout, so no history, ignored file or later edit reaches them.
Nor does a file that holds credentials, unless it is committed or the user lets it in.
"""

import bisect
import contextlib
import itertools
import json
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.common.home import home, state_dir
from ctxagent.common.leases import Lease, evict, lease_existing, lease_temporary, publish
from ctxagent.sandbox.credentials import credentials_in, credentials_in_edited, holds_credentials
from ctxagent.sandbox.files import DIRECTORY, SYMLINK, File, ProjectFile, git_mode, parents
from ctxagent.sandbox.first_commit import commit_files, files_under
from ctxagent.sandbox.git import GitError, blobs, head_commit, private_git, user_git
from ctxagent.sandbox.ignore import BY_PRODUCTS, IgnoreRules, files_matching

MAX_FILES = 500_000
MAX_BYTES = 8 << 30
SNAPSHOTS_KEPT = 16
MAX_SECRETS = 1000
# Part of the cache's key. Raise it when `holds_credentials` changes, so that no older verdict is reused.
_SCREENING_VERSION = 1


class _Entry(NamedTuple):
    status: os.stat_result
    is_committed: bool


class Snapshot:
    """`withheld` names the files that were kept out for holding credentials.

    `secrets` are the values in those files, in the ones that were let in, in `.env` and in uncommitted edits.
    """

    def __init__(
        self,
        lease: Lease,
        source: Path,
        modes: dict[str, int],
        withheld: Sequence[str] = (),
        secrets: Sequence[str] = (),
    ) -> None:
        self.withheld = list(withheld)
        self.secrets = list(secrets)
        self._lease = lease
        self._modes = modes
        self.source = source
        self.root = lease.folder / "tree"
        self.digest = (lease.folder / "digest").read_text()
        self.paths = sorted(modes)

    def __contains__(self, path: str) -> bool:
        return path in self._modes

    def read(self, path: str) -> File | None:
        mode = self._modes.get(path)
        if mode is None:
            return None
        place = self.root / path
        return File(os.fsencode(os.readlink(place)), mode) if mode == SYMLINK else ProjectFile(self.root, path)

    def text(self, path: str) -> str:
        file = self.read(path)
        return file.data.decode("utf-8-sig", errors="replace") if file else ""

    def under(self, folder: str) -> list[str]:
        # "0" is the character after "/".
        return self.paths[bisect.bisect_left(self.paths, folder + "/") : bisect.bisect_left(self.paths, folder + "0")]

    @cached_property
    def folders(self) -> frozenset[str]:
        innermost = {posixpath.dirname(path) for path in self.paths} - {""}
        return frozenset(innermost.union(*(parents(folder) for folder in innermost)))

    @cached_property
    def ignore_rules(self) -> IgnoreRules:
        gitignores = [path for path in self.paths if path == ".gitignore" or path.endswith("/.gitignore")]
        return IgnoreRules({posixpath.dirname(path): self.text(path) for path in gitignores})

    def close(self) -> None:
        self._lease.release()


def take_snapshot(repo: Path, leave_out: Sequence[Path] = (), let_in: Sequence[str] = ()) -> Snapshot:
    """Copy `repo` as it is now, uncommitted changes included. An unchanged repository is copied only once.

    Files that match a pattern of `let_in` are copied even if they hold credentials, or git ignores them.
    """
    repo = repo.resolve()
    if repo in (Path.home().resolve(), Path("/")):
        raise InputError(f"{repo} is not a project's folder, and may hold credentials. Give the repository itself.")
    admitted = files_matching(repo, let_in)
    entries = _list_project(repo, [path.resolve() for path in (*leave_out, home())], admitted)
    uncommitted = [path for path, entry in entries.items() if not entry.is_committed and _is_regular(entry)]
    screened = [path for path in uncommitted if path not in admitted]

    def fill(tree: Path) -> Iterator[str]:
        withheld = {path for path in screened if holds_credentials(repo, path)}
        if len(withheld) == len(entries):
            raise InputError(f"{repo} holds only files of credentials. Give the folder of a project.")
        (tree.parent / "withheld").write_text(json.dumps(sorted(withheld)))
        return _copying(repo, (path for path in entries if path not in withheld), tree)

    identity = [(path, s.st_mode, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, (s, _) in entries.items()]
    lease = _cached((str(repo), identity, screened, _SCREENING_VERSION), fill, lasting=False)
    if not (lease.folder / "source").exists():
        write_atomically(lease.folder / "source", os.fsencode(repo))
    withheld = json.loads((lease.folder / "withheld").read_text())
    modes = {path: mode for path, entry in entries.items() if (mode := git_mode(entry.status.st_mode))}
    for path in withheld:
        del modes[path]
    secrets = _secrets(repo, [*withheld, *admitted.intersection(uncommitted)]) + _secrets_in_edits(repo, lease)
    return Snapshot(lease, repo, modes, withheld, secrets)


def _is_regular(entry: _Entry) -> bool:
    return stat.S_ISREG(entry.status.st_mode)


def _secrets(repo: Path, paths: list[str]) -> list[str]:
    """With those of `.env`, which git mostly ignores, and whose values people paste into issues."""
    values: dict[str, None] = {}
    for path in sorted({".env", ".env.local", *paths}):
        with contextlib.suppress(OSError):
            if len(values) < MAX_SECRETS and stat.S_ISREG(os.lstat(repo / path).st_mode):
                values |= dict.fromkeys(credentials_in(repo / path))
    return list(values)


def _secrets_in_edits(repo: Path, lease: Lease) -> list[str]:
    """The secrets that were typed into committed files since. Content decides, as git can be told to overlook edits."""
    if not (commit := head_commit(repo)):
        return []
    kept, tree = lease.folder / f"secrets-since-{commit}", lease.folder / "tree"
    if not kept.exists():
        committed = blobs(user_git(repo, "ls-tree", "-rz", commit))
        values: list[str] = []
        for path, (mode, blob) in blobs(private_git(tree, "ls-tree", "-rz", "HEAD")).items():
            is_edited = mode != SYMLINK and path in committed and committed[path][1] != blob
            if is_edited and len(values) < MAX_SECRETS and (found := credentials_in_edited(tree, path)):
                before = b""
                with contextlib.suppress(GitError):
                    before = user_git(repo, "cat-file", "blob", committed[path][1])
                values += (value for value in found if value.encode() not in before)
        write_atomically(kept, json.dumps(values).encode())
    return list(json.loads(kept.read_text()))


def earlier_snapshot(repo: Path, digest: str) -> Snapshot | None:
    """`repo` as it once stood on this machine, if that is still in the cache."""
    wanted = os.fsencode(repo.resolve()), digest
    for folder in state_dir("cache", "snapshots").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found = (folder / "source").read_bytes(), (folder / "digest").read_text()
            if found == wanted and (lease := lease_existing(folder)):
                return Snapshot(lease, repo, _committed_modes(lease))
    return None


def built_snapshot(key: object, fill: Callable[[Path], None], *, source: Path | None, lasting: bool) -> Snapshot:
    """A snapshot of all that `fill` writes into a folder, which it does once for each `key`.

    A `lasting` one stays in the cache until `ctxagent clean`.
    """

    def filled(tree: Path) -> Iterator[str]:
        fill(tree)
        return files_under(tree)

    lease = _cached(key, filled, lasting=lasting)
    return Snapshot(lease, source or lease.folder, _committed_modes(lease))


def _committed_modes(lease: Lease) -> dict[str, int]:
    entries = private_git(lease.folder / "tree", "ls-files", "-sz").split(b"\0")[:-1]
    return {os.fsdecode(entry.partition(b"\t")[2]): int(entry[:6], 8) for entry in entries}


def copy_files(source: Path, paths: Iterable[str], target: Path) -> None:
    for _ in _copying(source, paths, target):
        pass


def _copying(source: Path, paths: Iterable[str], target: Path) -> Iterator[str]:
    """Yields each path once it is copied, with its permissions and times. `shutil.copy2` takes twice as long."""
    made = set()
    for path in paths:
        if (folder := posixpath.dirname(path)) not in made:
            os.makedirs(f"{target}/{folder}", exist_ok=True)
            made.add(folder)
        original, copy = f"{source}/{path}", f"{target}/{path}"
        status = os.lstat(original)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(original), copy)
        else:
            with open(original, "rb", buffering=0) as reader, open(copy, "wb") as writer:
                shutil.copyfileobj(reader, writer)
            os.chmod(copy, stat.S_IMODE(status.st_mode))
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        yield path


def _cached(key: object, fill: Callable[[Path], Iterator[str]], *, lasting: bool) -> Lease:
    """`fill` names the files that it puts into a folder."""
    cache = state_dir("cache", "tasks" if lasting else "snapshots")
    target = cache / digest_of_value(key, 24)
    if lease := lease_existing(target):
        return lease
    building = lease_temporary()
    try:
        (tree := building.folder / "tree").mkdir()
        (building.folder / "digest").write_text(commit_files(tree, fill(tree)))
    except BaseException:
        building.discard()
        raise
    lease = publish(building, target)
    if not lasting:
        evict(cache, SNAPSHOTS_KEPT)
    return lease


def _list_project(repo: Path, leave_out: list[Path], admitted: set[str]) -> dict[str, _Entry]:
    skipped = tuple(f"{path.relative_to(repo)}/" for path in leave_out if repo in path.parents)
    entries = {}
    size = 0
    let_in = ((path, _Entry(os.lstat(repo / path), False)) for path in sorted(admitted))
    for path, entry in itertools.chain(_walk(repo, "", is_project=True), let_in):
        if path in entries or f"{path}/".startswith(skipped) or not git_mode(entry.status.st_mode):
            continue
        entries[path] = entry
        size += entry.status.st_size
        if len(entries) > MAX_FILES or size > MAX_BYTES:
            raise InputError(
                f"{repo} holds over {MAX_FILES:,} files or {MAX_BYTES >> 30} GB that git does not ignore. "
                "Add data and build output to .gitignore, or give a sub-folder."
            )
    if not entries:
        raise InputError(f"{repo} holds no files that git would keep. Give the folder of a project.")
    return entries


def _walk(folder: Path, prefix: str, *, is_project: bool) -> Iterator[tuple[str, _Entry]]:
    """A submodule is part of the project. Another nested repository is not, so its commits vouch for nothing."""
    paths = _unignored(folder)
    committed = _committed(folder) if is_project else set()
    # The index may still list files of a folder that is now a link to somewhere else.
    folders = set(map(posixpath.dirname, paths))
    linked = {name for name in folders if os.path.realpath(folder / name) != str(folder / name)}
    for path in paths:
        try:
            status = os.lstat(f"{folder}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        if posixpath.dirname(path) in linked:
            continue
        if stat.S_ISDIR(status.st_mode) and (folder / path / ".git").exists():
            yield from _walk(folder / path, f"{prefix}{path}/", is_project=path in committed)
        elif git_mode(status.st_mode) not in (None, DIRECTORY):
            yield prefix + path, _Entry(status, path in committed)


def _committed(folder: Path) -> set[str]:
    try:
        return set(os.fsdecode(user_git(folder, "ls-tree", "-rz", "--name-only", "HEAD")).split("\0"))
    except GitError:  # Not a git repository, or one without a commit.
        return set()


def _unignored(folder: Path) -> list[str]:
    arguments = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    arguments += [f"--exclude={pattern}" for pattern in BY_PRODUCTS]
    try:
        listing = user_git(folder, *arguments)
    except GitError:
        listing = b""
    if listing in (b"", b"./\0"):  # Not a git repository, or a folder that an enclosing one ignores.
        empty = lease_temporary()
        try:
            private_git(empty.folder, "init", "--quiet", "--bare", "--template=")
            listing = private_git(folder, f"--git-dir={empty.folder}", "--work-tree=.", *arguments)
        finally:
            empty.discard()
    return sorted({os.fsdecode(name).rstrip("/") for name in listing.split(b"\0") if name})
