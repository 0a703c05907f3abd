"""The ancestors of a commit, packed so that a sandbox can be given them and nothing else of the user's repository.

The user's objects are read through a repository of ours that borrows them. It has no remote, hook, graft or
replacement, so nothing is fetched and nothing but the commits' own parents decides what an ancestor is.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.digests import digest_of_value
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.leases import Lease, evict, lease_existing, lease_temporary, publish
from ctxagent.sandbox.credentials import credentials_in_text, is_named_for_credentials
from ctxagent.sandbox.git import (
    GitError,
    describe_objects,
    new_git_folder,
    offline_git,
    private_git,
    quoted_path,
    read_objects,
)
from ctxagent.sandbox.subtree import keep_subtree
from ctxagent.store.trajectory import HistoryShown

HISTORIES_KEPT = 8

_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_MAX_PACKS = 24
_MAX_CREDENTIAL_FILES, _MAX_CREDENTIAL_FILE_BYTES, _MAX_SECRETS = 500, 256 << 10, 2000
# Deltas that the user's packs hold are reused if both ends are ancestors. Searching for more would take far longer.
_PACK_OBJECTS = ("-c", "core.compression=1", "pack-objects", "--quiet", "--window=0", "--delta-base-offset")


class Tag(NamedTuple):
    """A tag that is not annotated has its commit's id as its `object`."""

    name: str
    object: str
    commit: str


class History(NamedTuple):
    """What may be shown of a repository: the ancestors of `commit` within the folder `prefix`, and the tags on them.

    `shallow` holds the commits whose parents a shallow clone lacks, and `fetched` the packs of a partial clone.
    """

    objects: Path
    prefix: str
    commit: str
    tags: tuple[Tag, ...]
    shallow: tuple[str, ...]
    fetched: tuple[str, ...]

    def record(self) -> HistoryShown:
        return HistoryShown(tags=[tag.name for tag in self.tags], shallow=list(self.shallow))


class PackedHistory(NamedTuple):
    """`secrets` are the values in every version of each file that is named like a store of credentials."""

    commit: str
    secrets: list[str]


def find_history(repo: Path, commit: str | None, shown: HistoryShown | None = None) -> History | None:
    """Find the history of the folder `repo` up to `commit`. None if that commit is missing or lacks the folder.

    With what an earlier run was `shown`, tags and commits that the repository has gained since are left out.
    """
    if not commit or not _OBJECT_ID.fullmatch(commit):
        return None
    try:
        places = offline_git(repo, "rev-parse", "--git-path", "objects", "--git-path", "shallow", "--show-prefix")
        objects, shallow_file, prefix = os.fsdecode(places).removesuffix("\n").split("\n", 2)
        offline_git(repo, "cat-file", "-e", f"{commit}^{{commit}}:{prefix}")
        shallow = (repo / shallow_file).read_text().split() if (repo / shallow_file).is_file() else []
        listing = _tags_on_ancestors(repo, commit, shallow)
    except GitError:
        return None
    rows = [row.rstrip(" ").split(" ") for row in listing.decode(errors="replace").split("\n")[:-1]]
    tags = [Tag(row[0], row[1], row[-2]) for row in rows if row[-1] == "commit"]
    if shown:
        names = set(shown.tags)
        tags = [tag for tag in tags if tag.name in names]
        shallow += [name for name in shown.shallow if _OBJECT_ID.fullmatch(name) and len(name) == len(commit)]
    fetched = sorted(path.stem for path in (repo / objects / "pack").glob("*.promisor"))
    return History((repo / objects).resolve(), prefix, commit, tuple(tags), tuple(sorted(set(shallow))), tuple(fetched))


def _tags_on_ancestors(repo: Path, commit: str, shallow: list[str]) -> bytes:
    """List them, from the cache if the tags are the same as before. Git has to walk the whole history to tell."""
    listing = ("for-each-ref", "--format=%(refname:strip=2) %(objectname) %(objecttype) %(object) %(type)", "refs/tags")
    if not (every := offline_git(repo, *listing)):
        return b""
    cache = state_dir("cache", "tags")
    place = cache / digest_of_value((commit, shallow, every), 24)
    with contextlib.suppress(FileNotFoundError):
        return (place / "merged").read_bytes()
    merged = offline_git(repo, *listing, f"--merged={commit}")
    evict(cache, HISTORIES_KEPT)
    with contextlib.suppress(FileNotFoundError):  # Another process may evict it at once.
        place.mkdir(exist_ok=True)
        write_atomically(place / "merged", merged)
    return merged


def add_history(history: History, git_folder: Path) -> PackedHistory:
    """Put the history's objects and tags into a new repository. A sub-folder's commits get new ids."""
    work = lease_temporary()
    try:
        reader = new_git_folder(work.folder, like=history.commit)
        (reader / "objects/info/alternates").write_bytes(quoted_path(str(history.objects)) + b"\n")
        _write_lines(reader / "shallow", history.shallow)
        commit, tags, shallow = history.commit, history.tags, history.shallow
        if history.prefix:
            commits = keep_subtree(reader, commit, history.prefix)
            commit, shallow = commits[commit], ()
            tags = _retagged(reader, tags, commits)
        with contextlib.closing(_Packs(reader, history, commit)) as packs:
            packs.link_into(git_folder)
            secrets = packs.secrets
        found = describe_objects(git_folder, [*shallow, *(tag.commit for tag in tags)])
        tags = tuple(tag for tag in tags if tag.commit in found)
        if annotated := "".join(f"{tag.object}\n" for tag in tags if tag.object != tag.commit):
            private_git(reader, *_PACK_OBJECTS, str(git_folder / "objects/pack/pack"), stdin=annotated.encode())
    finally:
        work.discard()
    _write_lines(git_folder / "shallow", [name for name in shallow if name in found])
    _write_lines(git_folder / "packed-refs", [f"{tag.object} refs/tags/{tag.name}" for tag in tags])
    return PackedHistory(commit, secrets)


def _retagged(reader: Path, tags: Iterable[Tag], commits: dict[str, str]) -> tuple[Tag, ...]:
    """Move tags to a sub-folder's commits. Their messages are about the whole repository, so they are left out."""
    kept = [tag for tag in tags if tag.commit in commits]
    originals = read_objects(reader, [tag.object for tag in kept if tag.object != tag.commit])
    stream = []
    for tag in kept:
        name, commit = tag.name.encode(), commits[tag.commit].encode()
        if tagger := re.search(rb"(?m)^tagger .*\n", originals.get(tag.object, b"").partition(b"\n\n")[0] + b"\n"):
            stream.append(b"tag %s\nfrom %s\n%sdata 0\n" % (name, commit, tagger[0]))
        else:
            stream.append(b"reset refs/tags/%s\nfrom %s\n" % (name, commit))
    private_git(reader, "fast-import", "--quiet", "--date-format=raw-permissive", stdin=b"".join(stream))
    listing = private_git(reader, "for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/tags")
    objects = dict(row.split(" ") for row in listing.decode().split("\n")[:-1])
    return tuple(Tag(tag.name, objects[tag.name], commits[tag.commit]) for tag in kept)


class _Packs:
    """The cached packs of one commit's ancestors. Those of an earlier commit are built on."""

    def __init__(self, reader: Path, history: History, commit: str) -> None:
        self._reader = reader
        self._commit = commit
        self._cache = state_dir("cache", "history")
        self._family = digest_of_value((str(history.objects), history.prefix, history.shallow, history.fetched), 16)
        target = self._cache / f"{self._family}-{commit}"
        self._lease = lease_existing(target) or self._build(target)
        self.secrets: list[str] = json.loads((self._lease.folder / "secrets.json").read_text())

    def link_into(self, git_folder: Path) -> None:
        _link_packs(self._lease.folder, git_folder / "objects/pack")

    def close(self) -> None:
        self._lease.release()

    def _build(self, target: Path) -> Lease:
        building, secrets, revisions = lease_temporary(), [], [self._commit]
        try:
            if earlier := self._earlier():
                try:
                    _link_packs(earlier.folder, building.folder)
                    secrets = json.loads((earlier.folder / "secrets.json").read_text())
                    revisions.append("^" + earlier.folder.name.partition("-")[2])
                finally:
                    earlier.release()
            with tempfile.TemporaryFile(dir=building.folder) as listing:
                private_git(self._reader, "rev-list", "--objects", "--missing=allow-any", *revisions, output=listing)
                listing.seek(0)
                named: list[str] = []
                private_git(self._reader, *_PACK_OBJECTS, str(building.folder / "pack"), stdin=_noting(listing, named))
            secrets = list(dict.fromkeys([*self._secrets_in(named), *secrets]))[:_MAX_SECRETS]
            (building.folder / "secrets.json").write_text(json.dumps(secrets))
        except BaseException:
            building.discard()
            raise
        lease = publish(building, target)
        evict(self._cache, HISTORIES_KEPT)
        return lease

    def _earlier(self) -> Lease | None:
        """The cached history of the nearest ancestor, unless it has grown to many packs."""
        cached = {folder.name.partition("-")[2]: folder for folder in self._cache.glob(f"{self._family}-*")}
        ancestors = private_git(self._reader, "rev-list", self._commit).decode().split() if cached else []
        nearest = next((cached[commit] for commit in ancestors if commit in cached), None)
        return lease_existing(nearest) if nearest and len(list(nearest.glob("*.pack"))) < _MAX_PACKS else None

    def _secrets_in(self, objects: list[str]) -> Iterator[str]:
        found = describe_objects(self._reader, objects).values()
        files = [blob.id for blob in found if blob.kind == "blob" and blob.size <= _MAX_CREDENTIAL_FILE_BYTES]
        for data in read_objects(self._reader, files[:_MAX_CREDENTIAL_FILES]).values():
            yield from credentials_in_text(data.decode("utf-8-sig", errors="replace"))


def _noting(listing: Iterable[bytes], named: list[str]) -> Iterator[bytes]:
    """Pass on the lines of `rev-list --objects`, and add to `named` the objects with a path like a credential's."""
    verdicts = {b"": False, b"\n": False}
    for line in listing:
        name, _, path = line.partition(b" ")
        if path not in verdicts:
            verdicts[path] = is_named_for_credentials(os.fsdecode(path[:-1]).lower())
        if verdicts[path]:
            named.append(name.decode())
        yield line


def _link_packs(source: Path, target: Path) -> None:
    for pack in source.glob("pack-*"):
        try:
            os.link(pack, target / pack.name)
        except OSError:  # Not every file system has hard links.
            shutil.copy(pack, target)


def _write_lines(file: Path, lines: Iterable[str]) -> None:
    if text := "".join(f"{line}\n" for line in lines):
        file.write_text(text, encoding="utf-8")
