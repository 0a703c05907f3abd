"""Changes as a git patch, exact to the byte."""

import itertools
import os
import posixpath
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ctxagent.common.leases import lease_temporary
from ctxagent.sandbox.files import DIRECTORY, SYMLINK, Change, File
from ctxagent.sandbox.git import private_git, quoted_path


def make_patch(changes: Sequence[Change], *, show_moves: bool = True) -> bytes:
    """Write changes as a git patch. With `show_moves`, a file that moved unchanged is a rename without content."""
    if not changes:
        return b""
    before = {change.path: change.before for change in changes if change.before}
    after = {change.path: change.after for change in changes if change.after}
    gone = {path: file for path, file in before.items() if path not in after}
    arrived = {path: file for path, file in after.items() if path not in before}
    for new, old in pair_moves(gone, arrived).items() if show_moves else ():
        # Git only needs to see that the two are the same, which a stand-in shows at any size.
        stand_in = secrets.token_hex().encode()
        before[old], after[new] = File(stand_in, before[old].mode), File(stand_in, after[new].mode)
    stream = itertools.chain(_commit(b"before", before), _commit(b"after", after))
    work = lease_temporary()
    try:
        private_git(work.folder, "init", "--quiet", "--bare", "--template=")
        private_git(work.folder, "-c", "core.ignoreCase=false", "fast-import", "--quiet", stdin=stream)
        renames = "--find-renames=100%" if show_moves else "--no-renames"
        return private_git(
            work.folder, "diff-tree", "--patch", "--binary", "--no-rename-empty", renames, "before", "after"
        )
    finally:
        work.discard()


def pair_moves(gone: Mapping[str, File], arrived: Mapping[str, File]) -> dict[str, str]:
    """Map each new path to the old one that had its content. Files with the same name are paired first."""
    sizes = {file.size for file in gone.values()} & {file.size for file in arrived.values()}
    pairs: dict[str, str] = {}
    for by_name in (True, False):
        waiting: dict[object, deque[str]] = defaultdict(deque)
        taken = set(pairs.values())
        for path, file in gone.items():
            if path not in taken and file.size in sizes and not file.unread and file.mode != DIRECTORY:
                waiting[_likeness(path, file, by_name)].append(path)
        for path, file in arrived.items():
            is_candidate = path not in pairs and file.size in sizes and not file.unread and file.mode != DIRECTORY
            if is_candidate and (sources := waiting[_likeness(path, file, by_name)]):
                pairs[path] = sources.popleft()
    return pairs


def apply_patch(folder: Path, patch: bytes) -> None:
    """Run `git apply` in a folder of ours. With no repository in sight, git changes exactly these bytes."""
    private_git(
        folder, f"--git-dir={os.devnull}", "apply", "--whitespace=nowarn", stdin=patch.removesuffix(b"\n") + b"\n"
    )


def _likeness(path: str, file: File, by_name: bool) -> tuple[str, bool, str]:
    """All empty files are alike, so only their names can tie them together."""
    return file.sha256, file.mode == SYMLINK, posixpath.basename(path) if by_name or not file.size else ""


def _commit(branch: bytes, files: Mapping[str, File]) -> Iterator[bytes]:
    yield b"commit refs/heads/%s\ncommitter ctxagent <ctxagent@localhost> 0 +0000\ndata 0\n" % branch
    for path, file in files.items():
        yield b"M %o inline %s\ndata %d\n" % (file.mode, quoted_path(path), file.size)
        yield from file.chunks()
        yield b"\n"
