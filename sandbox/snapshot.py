"""A frozen copy of a repository's unignored files.

Sandboxes are built from it and never from the checkout, so no ignored file or later edit reaches them.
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.digests import digest, digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice, ignore
from ctxagent.common.files import write_atomically
from ctxagent.common.home import home, state_dir
from ctxagent.common.leases import Lease, evict, lease_existing, lease_temporary, publish
from ctxagent.sandbox.by_products import BY_PRODUCTS
from ctxagent.sandbox.checkout import check_out_into, submodules_at
from ctxagent.sandbox.copying import Blob, blob_at, copy_files, tree_id
from ctxagent.sandbox.credentials import credentials_in, credentials_in_edited, holds_credentials
from ctxagent.sandbox.files import SYMLINK, File, ProjectFile, git_mode
from ctxagent.sandbox.git import GitError, blobs, offline_git, private_git, user_git
from ctxagent.sandbox.git_folder import GitFolder
from ctxagent.sandbox.handover import restore_tree, superseded_snapshots, take_over_tree
from ctxagent.sandbox.history import History, find_history
from ctxagent.sandbox.ignore import IgnoreRules, files_matching

MAX_FILES = 500_000
MAX_BYTES = 8 << 30
SNAPSHOTS_KEPT = 16
MAX_SECRETS = 1000
# Part of the cache's key. Raise it when `holds_credentials` changes, so that no older verdict is reused.
_SCREENING_VERSION = 1


class _Entry(NamedTuple):
    """`committed` is the file's blob in HEAD."""

    status: os.stat_result
    committed: Blob | None


class Snapshot:
    """The files lie under `root`, whose `.git` is empty. `git` builds the one that a sandbox gets.

    `digest` is git's id of their tree. `withheld` names the files that were kept out for holding credentials.
    `secrets` are the values in those files, in the ones that were let in, in `.env` and in uncommitted edits.
    """

    def __init__(
        self,
        lease: Lease,
        source: Path,
        files: Mapping[str, Blob],
        withheld: Sequence[str] = (),
        secrets: Sequence[str] = (),
        history: History | None = None,
        listener: Callable[[Notice], None] = ignore,
    ) -> None:
        self.withheld = list(withheld)
        self.secrets = list(secrets)
        self._lease = lease
        self.blobs = files
        self.source = source
        self.root = lease.folder / "tree"
        self.digest = (lease.folder / "digest").read_text()
        self.paths = sorted(files)
        self.git = GitFolder(self.root, files, history, listener)

    def with_history(self, history: History | None, listener: Callable[[Notice], None] = ignore) -> "Snapshot":
        """The same files, whose sandboxes get `history` and not a single commit. Close it as well as this one."""
        lease = Lease(self._lease.folder)
        return Snapshot(lease, self.source, self.blobs, self.withheld, self.secrets, history, listener)

    def as_in_format_1(self) -> "Snapshot":
        """The same files with a whole `.git` among them, which a run of that format saw with `ls` and `grep -r`.

        The commit then had a clock in it, so only that release's own copy can give the same id. Close both snapshots.
        """
        for folder in state_dir("cache", "snapshots").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not (folder / "blobs").exists() and (folder / "digest").read_text() == self.digest:
                    return Snapshot(Lease(folder), self.source, self.blobs, self.withheld, self.secrets)

        def fill(tree: Path) -> dict[str, Blob]:
            with contextlib.closing(self.with_history(None)) as plain:
                shutil.copytree(plain.git.start().result().folder, tree / ".git")
            return copy_files(self.root, self.paths, tree)

        lease, files = _cached(digest_of_value((self._lease.folder.name, "format 1"), 24), fill, lasting=False)
        return Snapshot(lease, self.source, files, self.withheld, self.secrets)

    def __contains__(self, path: str) -> bool:
        return path in self.blobs

    def read(self, path: str) -> File | None:
        if path not in self.blobs:
            return None
        mode, place = self.blobs[path][0], self.root / path
        return File(os.fsencode(os.readlink(place)), mode) if mode == SYMLINK else ProjectFile(self.root, path)

    def text(self, path: str) -> str:
        file = self.read(path)
        return file.data.decode("utf-8-sig", errors="replace") if file else ""

    def under(self, folder: str) -> list[str]:
        # "0" is the character after "/".
        return self.paths[bisect.bisect_left(self.paths, folder + "/") : bisect.bisect_left(self.paths, folder + "0")]

    @cached_property
    def folders(self) -> frozenset[str]:
        return frozenset(_folders_of(self.paths))

    @cached_property
    def ignore_rules(self) -> IgnoreRules:
        gitignores = [path for path in self.paths if path == ".gitignore" or path.endswith("/.gitignore")]
        return IgnoreRules({posixpath.dirname(path): self.text(path) for path in gitignores})

    def close(self) -> None:
        self.git.close()
        # Removing a large tree takes seconds, which the start of a run should not wait for.
        if self._lease.folder.parent.name == "snapshots":
            with contextlib.suppress(FileNotFoundError):
                evict(self._lease.folder.parent, SNAPSHOTS_KEPT)
                evict(superseded_snapshots(), SNAPSHOTS_KEPT)
        self._lease.release()


def take_snapshot(repo: Path, leave_out: Sequence[Path] = (), let_in: Sequence[str] = ()) -> Snapshot:
    """Copy `repo` as it is now, uncommitted changes included. An unchanged repository is copied only once.

    Files that match a pattern of `let_in` are copied even if they hold credentials, or git ignores them.
    Its sandboxes get no history, unless `with_history` adds it.
    """
    repo = repo.resolve()
    if repo in (Path.home().resolve(), Path("/")):
        raise InputError(f"{repo} is not a project's folder, and may hold credentials. Give the repository itself.")
    admitted = files_matching(repo, let_in)
    entries = _list_project(repo, [path.resolve() for path in (*leave_out, home())], admitted)
    uncommitted = [path for path, entry in entries.items() if not entry.committed and _is_regular(entry)]
    screened = [path for path in uncommitted if path not in admitted]

    stamps = {path: f"{s.st_mode} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for path, (s, _) in entries.items()}
    listed = os.fsencode("\0".join(itertools.chain(stamps, stamps.values())))
    name = digest_of_value((str(repo), digest(listed), screened, _SCREENING_VERSION), 24)

    def fill(tree: Path) -> dict[str, Blob]:
        withheld = {path for path in screened if holds_credentials(repo, path)}
        if len(withheld) == len(entries):
            raise InputError(f"{repo} holds only files of credentials. Give the folder of a project.")
        (tree.parent / "withheld").write_text(json.dumps(sorted(withheld)))
        for path in withheld:
            del stamps[path]
        kept = take_over_tree(repo, stamps, tree, name)
        return kept | copy_files(repo, (path for path in stamps if path not in kept), tree)

    lease, files = _cached(name, fill, lasting=False)
    if not (lease.folder / "source").exists():
        write_atomically(lease.folder / "source", os.fsencode(repo))
    withheld = json.loads((lease.folder / "withheld").read_text())
    secrets = _secrets(repo, [*withheld, *admitted.intersection(uncommitted)])
    return Snapshot(lease, repo, files, withheld, secrets + _secrets_in_edits(repo, lease, entries, files))


def snapshot_of_commit(repo: Path, commit: str) -> Snapshot:
    """Snapshot the folder `repo` as a checkout of `commit` would have it, with that commit's history.

    Submodules come along if they are initialised and have their commits. The repository is not written.
    """
    repo = repo.resolve()
    try:
        name = offline_git(repo, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
    except GitError:
        raise InputError(f"{repo} has no commit {commit!r}. Check the name, or fetch it.") from None
    if not (history := find_history(repo, name)):
        raise InputError(f"The commit {commit} does not have the folder {repo}. Choose another commit or folder.")
    commits = {"": name, **submodules_at(repo, name)}

    def fill(tree: Path) -> None:
        for path, each in commits.items():
            check_out_into(repo / path, each, tree / path)

    with contextlib.closing(built_snapshot((str(repo), commits), fill, source=repo, lasting=False)) as files:
        return files.with_history(history)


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


def _secrets_in_edits(repo: Path, lease: Lease, entries: dict[str, _Entry], files: Mapping[str, Blob]) -> list[str]:
    """The secrets that were typed into committed files since. Content decides, as git can be told to overlook edits."""
    edited = {
        path: committed[1]
        for path, blob in files.items()
        if (committed := entries[path].committed) and committed[1] != blob[1] and blob[0] != SYMLINK
    }
    kept = lease.folder / f"secrets-since-{digest_of_value(sorted(edited.items()), 16)}"
    if not kept.exists():
        values: list[str] = []
        for path, committed_id in edited.items():
            if len(values) < MAX_SECRETS and (found := credentials_in_edited(lease.folder / "tree", path)):
                before = b""
                with contextlib.suppress(GitError):  # From the file's own folder, which may be in a submodule.
                    before = offline_git((repo / path).parent, "cat-file", "blob", committed_id)
                values += (value for value in found if value.encode() not in before)
        write_atomically(kept, json.dumps(values).encode())
    return list(json.loads(kept.read_text()))


def earlier_snapshot(repo: Path, tree: str) -> Snapshot | None:
    """`repo` as it stood on this machine when its digest was `tree`, if that is still in the cache."""
    wanted = os.fsencode(repo.resolve()), tree
    for folder in (*state_dir("cache", "snapshots").iterdir(), *superseded_snapshots().iterdir()):
        with contextlib.suppress(OSError):  # It or one of its heirs may have been evicted.
            if ((folder / "source").read_bytes(), (folder / "digest").read_text()) != wanted:
                continue
            if folder.parent == superseded_snapshots():
                restored = built_snapshot(folder.name, partial(restore_tree, folder), source=repo, lasting=False)
                if restored.digest == tree:
                    return restored
                restored.close()
            elif lease := lease_existing(folder):
                return Snapshot(lease, repo, _stored_blobs(lease))
    return None


def built_snapshot(key: object, fill: Callable[[Path], None], *, source: Path | None, lasting: bool) -> Snapshot:
    """A snapshot of all that `fill` writes into a folder, which it does once for each `key`.

    A `lasting` one stays in the cache until `ctxagent clean`.
    """

    def filled(tree: Path) -> dict[str, Blob]:
        fill(tree)
        return dict(_blobs_under(tree))

    lease, files = _cached(digest_of_value(key, 24), filled, lasting=lasting)
    return Snapshot(lease, source or lease.folder, files)


def _blobs_under(tree: Path) -> Iterator[tuple[str, Blob]]:
    for parent, folders, files in os.walk(tree):
        folders[:] = [name for name in folders if name != ".git"]
        for name in files + folders:
            if name != ".git" and (blob := blob_at(f"{parent}/{name}")):
                yield f"{parent}/{name}".removeprefix(f"{tree}/"), blob


def _stored_blobs(lease: Lease) -> dict[str, Blob]:
    try:
        return blobs((lease.folder / "blobs").read_bytes())
    except FileNotFoundError:  # An earlier release made it.
        return dict(_blobs_under(lease.folder / "tree"))


def _cached(name: str, fill: Callable[[Path], dict[str, Blob]], *, lasting: bool) -> tuple[Lease, dict[str, Blob]]:
    """Find or build a snapshot's folder. `fill` returns the files that it puts into a tree."""
    target = state_dir("cache", "tasks" if lasting else "snapshots") / name
    if lease := lease_existing(target):
        return lease, _stored_blobs(lease)
    building = lease_temporary()
    try:
        (tree := building.folder / "tree").mkdir()
        files = fill(tree)
        (tree / ".git").mkdir(exist_ok=True)
        (building.folder / "digest").write_text(tree_id(files))
        rows = (f"{mode:o} {blob}\t{path}\0" for path, (mode, blob) in files.items())
        (building.folder / "blobs").write_bytes(os.fsencode("".join(rows)))
    except BaseException:
        building.discard()
        raise
    lease = publish(building, target)
    return lease, files if lease is building else _stored_blobs(lease)


def _list_project(repo: Path, leave_out: list[Path], admitted: set[str]) -> dict[str, _Entry]:
    skipped = tuple(f"{path.relative_to(repo)}/" for path in leave_out if repo in path.parents)
    entries = {}
    size = 0
    let_in = ((path, _Entry(os.lstat(repo / path), None)) for path in sorted(admitted))
    for path, entry in itertools.chain(_walk(repo, "", is_project=True), let_in):
        if path in entries or (skipped and f"{path}/".startswith(skipped)) or not git_mode(entry.status.st_mode):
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
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(_unignored, folder)
        committed = _committed(folder) if is_project else {}
        # Most files are committed, and can be looked at while git still searches for the others.
        statuses, folders = _statuses(folder, committed), _folders_of(list(committed))
        linked = _links_among(folder, folders)
        paths = listing.result()
    others = [path for path in paths if path not in committed]
    statuses |= _statuses(folder, others)
    # The index may still list files of a folder that is now a link to somewhere else.
    linked += _links_among(folder, _folders_of(others) - folders)
    for path in paths:
        if not (status := statuses.get(path)) or path.startswith(linked):
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield prefix + path, _Entry(status, committed.get(path))
        elif (folder / path / ".git").exists():
            yield from _walk(folder / path, f"{prefix}{path}/", is_project=path in committed)


def _statuses(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    found, prefix = {}, f"{root}/"
    for path in paths:
        try:
            found[path] = os.lstat(prefix + path)
        except (FileNotFoundError, NotADirectoryError):
            continue
    return found


def _links_among(root: Path, folders: set[str]) -> tuple[str, ...]:
    return tuple(f"{name}/" for name, status in _statuses(root, folders).items() if stat.S_ISLNK(status.st_mode))


def _folders_of(paths: Sequence[str]) -> set[str]:
    folders: set[str] = set()
    names: Iterable[str] = paths
    while names := {name.rpartition("/")[0] for name in names} - folders - {""}:
        folders.update(names)
    return folders


def _committed(folder: Path) -> dict[str, Blob]:
    try:
        return blobs(offline_git(folder, "ls-tree", "-rz", "HEAD"))
    except GitError:  # Not a git repository, or one without a commit.
        return {}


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
    return sorted(dict.fromkeys(name.rstrip("/") for name in os.fsdecode(listing).split("\0") if name))
