"""Running git on the host."""

import contextlib
import fcntl
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from subprocess import PIPE

from ctxagent.common.errors import DiskFullError, InputError

_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_PIPE_BYTES = 1 << 18  # With the usual 64 kB, git and its feeder mostly wait for each other.
_PRIVATE = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "ctxagent",
    "GIT_AUTHOR_EMAIL": "ctxagent@localhost",
    "GIT_COMMITTER_NAME": "ctxagent",
    "GIT_COMMITTER_EMAIL": "ctxagent@localhost",
}

_log = logging.getLogger(__name__)


class GitError(InputError):
    """Git refused; the message is its own."""


def user_git(folder: Path, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Run git with the user's configuration and credentials."""
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    return _run(folder, arguments, stdin, {**inherited, **(env or {})})


def private_git(
    folder: Path, *arguments: str, stdin: bytes | Iterator[bytes] = b"", success: Container[int] = (0,)
) -> bytes:
    """Run git on a repository of ours, where no setting of the user's may change the result.

    An iterator is sent as it comes, to a command that says little until it has read all.
    `success` holds the exit codes that are no failure.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return _run(folder, ("-c", "core.fsync=none", *arguments), stdin, inherited | _PRIVATE, success)


def succeeds(folder: Path, *arguments: str) -> bool:
    try:
        user_git(folder, *arguments)
    except GitError:
        return False
    return True


def head_commit(folder: Path) -> str | None:
    try:
        return user_git(folder, "rev-parse", "--verify", "HEAD").decode().strip()
    except GitError:
        return None


def place_in_repository(folder: Path) -> tuple[Path, str]:
    """The repository's root, and the way from there to `folder`: empty, or ending in a slash."""
    prefix = os.fsdecode(user_git(folder, "rev-parse", "--show-prefix")).rstrip("\n")
    return folder.joinpath(*[".."] * prefix.count("/")), prefix


def blobs(listing: bytes) -> dict[str, tuple[int, str]]:
    """Each path's mode and object id, from the output of `ls-tree -rz`."""
    rows = (row.split("\t", 1) for row in os.fsdecode(listing).split("\0")[:-1])
    return {path: (int(fields[:6], 8), fields.rpartition(" ")[2]) for fields, path in rows}


def quoted_path(path: str) -> bytes:
    """Quote a path as `fast-import` reads it."""
    return b'"%s"' % re.sub(rb'["\\\n]', lambda found: b"\\%03o" % found[0][0], os.fsencode(path))


def _run(
    folder: Path,
    arguments: tuple[str, ...],
    stdin: bytes | Iterator[bytes],
    env: dict[str, str],
    success: Container[int] = (0,),
) -> bytes:
    # A repository's own configuration can name a program to run as its file monitor.
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=false", *arguments]
    try:
        git = subprocess.Popen(command, _PIPE_BYTES, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env | {"LC_ALL": "C"})
    except FileNotFoundError:
        raise InputError("ctxagent needs git, which is not on PATH. Install it, as in `apt install git`.") from None
    with git:
        if git.stdin and not isinstance(stdin, bytes):
            with contextlib.suppress(AttributeError, OSError):  # Linux alone can, and only within a quota.
                fcntl.fcntl(git.stdin, fcntl.F_SETPIPE_SZ, 4 * _PIPE_BYTES)
            with contextlib.suppress(BrokenPipeError):  # Git has given up, and says why below.
                git.stdin.writelines(stdin)
        output, errors = git.communicate(stdin if isinstance(stdin, bytes) else b"")
    if git.returncode not in success:
        message = errors.decode(errors="replace").strip()
        _log.debug("%s exited with %d: %s", shlex.join(command), git.returncode, message)
        raise DiskFullError(str(folder)) if "No space left" in message else GitError(message)
    return output
