"""Changes as a git patch, exact to the byte."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.git import private_git, quoted_path
from ctxagent.store.leases import lease_temporary


def make_patch(changes: Sequence[Change]) -> bytes:
    if not changes:
        return b""
    stream = b"".join(
        [
            *_commit(b"before", [(change.path, change.before) for change in changes]),
            *_commit(b"after", [(change.path, change.after) for change in changes]),
        ]
    )
    work = lease_temporary()
    try:
        private_git(work.folder, "init", "--quiet", "--bare", "--template=")
        private_git(work.folder, "-c", "core.ignoreCase=false", "fast-import", "--quiet", stdin=stream)
        return private_git(work.folder, "diff-tree", "--patch", "--binary", "--no-renames", "before", "after")
    finally:
        work.discard()


def apply_patch(folder: Path, patch: bytes) -> None:
    """All or nothing. With no repository in sight git changes exactly these bytes, relative to `folder`."""
    private_git(
        folder, f"--git-dir={os.devnull}", "apply", "--whitespace=nowarn", stdin=patch.removesuffix(b"\n") + b"\n"
    )


def _commit(branch: bytes, files: list[tuple[str, File | None]]) -> Iterator[bytes]:
    yield b"commit refs/heads/%s\ncommitter ctxagent <ctxagent@localhost> 0 +0000\ndata 0\n" % branch
    for path, file in files:
        if file:
            yield b"M %o inline %s\ndata %d\n%s\n" % (file.mode, quoted_path(path), len(file.data), file.data)
