"""Running git on the host."""

import contextlib
import fcntl
import logging
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from subprocess import PIPE
from typing import IO, Generic, NamedTuple, TypeVar

from ctxagent.common.errors import DiskFullError, InputError, SandboxError

GITLINK = 0o160000

_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_TREE_ROW = re.compile(r"(\d+) (?:blob |commit |tree )?(\w+)\t([^\0]*)\0")
_PIPE_BYTES = 1 << 18  # With the usual 64 kB, git and its feeder mostly wait for each other.
_PRIVATE = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "ctxagent",
    "GIT_AUTHOR_EMAIL": "ctxagent@localhost",
    "GIT_COMMITTER_NAME": "ctxagent",
    "GIT_COMMITTER_EMAIL": "ctxagent@localhost",
}
# Loosening a small pack would renew the time of each object that a lending repository has already.
_PRIVATE_SETTINGS = ("-c", "core.fsync=none", "-c", "fastimport.unpackLimit=0")
# Releases before 2.39.4 lack the first variable, and are stopped by the second.
_OFFLINE = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
_TRUE_PARENTS = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_GRAFT_FILE": os.devnull}

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class GitError(InputError):
    """Git refused; the message is its own."""


class GitObject(NamedTuple):
    id: str
    kind: str
    size: int


class BackgroundJob(threading.Thread, Generic[_Result]):
    """Runs a function that mostly waits for git, and can be stopped at any time."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        super().__init__(daemon=True)
        self.result: Future[_Result] = Future()
        self.result.set_running_or_notify_cancel()
        self._work = work
        self._git: subprocess.Popen[bytes] | None = None
        self._is_stopping = False
        self.start()

    def run(self) -> None:
        try:
            self.result.set_result(self._work())
        except BaseException as error:
            self.result.set_exception(error)

    def stop(self) -> None:
        self._is_stopping = True
        if self._git:
            self._git.kill()
        self.join()

    @contextlib.contextmanager
    def running(self, git: subprocess.Popen[bytes]) -> Iterator[None]:
        self._git = git
        if self._is_stopping:
            git.kill()
        yield
        if self._is_stopping:
            raise SandboxError("The repository was closed while git was at work on it.")


def user_git(folder: Path, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Run git with the user's configuration and credentials."""
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    return _run(folder, arguments, stdin, {**inherited, **(env or {})})


def offline_git(folder: Path, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Read the user's repository as its objects have it. A partial clone fetches nothing, and no graft counts."""
    return user_git(folder, *arguments, stdin=stdin, env={**_OFFLINE, **_TRUE_PARENTS, **(env or {})})


def private_git(
    folder: Path,
    *arguments: str,
    stdin: bytes | Iterator[bytes] = b"",
    success: Container[int] = (0,),
    output: IO[bytes] | None = None,
) -> bytes:
    """Run git on a repository of ours, where no setting of the user's may change the result.

    An iterator is sent as it comes, to a command that says little until it has read all.
    `success` holds the exit codes that are no failure. With an `output` file, nothing is returned.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return _run(folder, (*_PRIVATE_SETTINGS, *arguments), stdin, inherited | _PRIVATE, success, output)


def new_git_folder(folder: Path, like: str, branch: str = "main") -> Path:
    """Make an empty folder a bare repository, with the same kind of object ids as `like`."""
    options = ["--object-format=sha256"] if len(like) == 64 else []
    private_git(folder, "init", "--quiet", "--bare", "--template=", f"--initial-branch={branch}", *options)
    return folder


def describe_objects(folder: Path, names: Sequence[str]) -> dict[str, GitObject]:
    """Look up names such as an id or `COMMIT:PATH` in a repository of ours. What is missing is left out."""
    if not names:
        return {}
    listing = private_git(folder, "cat-file", "--batch-check", "--buffer", stdin=os.fsencode("\n".join(names) + "\n"))
    rows = zip(names, (row.split(" ") for row in os.fsdecode(listing).split("\n")), strict=False)
    return {name: GitObject(row[0], row[1], int(row[2])) for name, row in rows if row[-1].isdigit()}


def read_objects(folder: Path, ids: Sequence[str]) -> dict[str, bytes]:
    """Read objects that a repository of ours has."""
    data = private_git(folder, "cat-file", "--batch", "--buffer", stdin="\n".join(ids).encode()) if ids else b""
    objects, position = {}, 0
    for name in ids:
        start = data.index(b"\n", position) + 1
        if not (size := data[position:start].split()[-1]).isdigit():
            raise GitError(f"the object {name} is missing")
        objects[name], position = data[start : start + int(size)], start + int(size) + 1
    return objects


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
    return {path: (int(mode, 8), name) for mode, name, path in _TREE_ROW.findall(os.fsdecode(listing))}


def quoted_path(path: str) -> bytes:
    """Quote a path as `fast-import` reads it."""
    return b'"%s"' % re.sub(rb'["\\\n]', lambda found: b"\\%03o" % found[0][0], os.fsencode(path))


def _run(
    folder: Path,
    arguments: tuple[str, ...],
    stdin: bytes | Iterator[bytes],
    env: dict[str, str],
    success: Container[int] = (0,),
    output: IO[bytes] | None = None,
) -> bytes:
    # A repository's own configuration can name a program to run as its file monitor.
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=false", *arguments]
    try:
        git = subprocess.Popen(
            command, _PIPE_BYTES, stdin=PIPE, stdout=output or PIPE, stderr=PIPE, env=env | {"LC_ALL": "C"}
        )
    except FileNotFoundError:
        raise InputError("ctxagent needs git, which is not on PATH. Install it, as in `apt install git`.") from None
    job = threading.current_thread()
    with git, job.running(git) if isinstance(job, BackgroundJob) else contextlib.nullcontext():
        if git.stdin and not isinstance(stdin, bytes):
            with contextlib.suppress(AttributeError, OSError):  # Linux alone can, and only within a quota.
                fcntl.fcntl(git.stdin, fcntl.F_SETPIPE_SZ, 4 * _PIPE_BYTES)
            with contextlib.suppress(BrokenPipeError):  # Git has given up, and says why below.
                git.stdin.writelines(stdin)
        printed, errors = git.communicate(stdin if isinstance(stdin, bytes) else b"")
    if git.returncode not in success:
        message = errors.decode(errors="replace").strip()
        _log.debug("%s exited with %d: %s", shlex.join(command), git.returncode, message)
        raise DiskFullError(str(folder)) if "No space left" in message else GitError(message)
    return printed or b""
