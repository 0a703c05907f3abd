"""A working tree as it stood when a turn began: its commit, and a copy of each file that differed from that.

Git's index says which files those are, so the cost does not grow with the size of the committed files.
The repository is not written.
"""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.errors import InputError
from ctxagent.common.home import home
from ctxagent.sandbox.by_products import ALWAYS_IGNORED
from ctxagent.sandbox.git import GITLINK, GitError, offline_git

MAX_COPIED_BYTES = 64 << 20

_ABSENT = ""


class Uncommitted(NamedTuple):
    """How a working tree differs from the commit `head`. A stamp changes whenever its file is written."""

    head: str
    stamps: dict[str, str]


class Baseline(NamedTuple):
    """The folder `project` at the time `taken`.

    `copies` gives each uncommitted file's mode, and its start and size in the one file that holds them all.
    """

    project: str
    taken: int
    head: str
    stamps: dict[str, str]
    copies: dict[str, tuple[int, int, int]]

    def was_absent(self, path: str) -> bool:
        return self.stamps.get(path) == _ABSENT

    def renewed(self, head: str) -> "Baseline":
        """The baseline of a later turn that begins with the same uncommitted files."""
        return self._replace(taken=int(time.time()), head=head)


def find_root(folder: Path) -> Path:
    """The root of the repository around `folder`. A home folder that is kept in git is no project."""
    root = next((each for each in _upwards(folder) if (each / ".git").exists()), None)
    if root is None or root == Path.home().resolve():
        raise InputError(f"{folder} is in no project's git repository. Go to one, or run `git init` and commit.")
    return root


def find_project(folder: Path) -> Path:
    """The root of the repository around `folder`, or a nearer folder that has its own ctxagent.toml."""
    root = find_root(folder)
    return next(each for each in _upwards(folder) if each == root or (each / "ctxagent.toml").is_file())


def find_uncommitted(project: Path) -> Uncommitted:
    options = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=no")
    status = _git(project, "status", *options, "--ignore-submodules=none", ".")
    head = next(row.split()[-1] for row in status if row.startswith("# branch.oid "))
    if head == "(initial)":
        raise InputError(f"{project} has no commit, so there is no base. Commit one first.")
    prefix = f"{project}/".removeprefix(f"{find_root(project)}/")
    stamps: dict[str, str] = {}
    for fields in (row.split(" ", 10 if row[0] == "u" else 8) for row in status if row[0] != "#"):
        path = fields[-1].removeprefix(prefix)
        if fields[2].startswith("S") and (project / path / ".git").exists():
            submodule = find_uncommitted(project / path)
            stamps |= {f"{path}/{inner}": stamp for inner, stamp in submodule.stamps.items()}
            stamps |= {f"{path}/": submodule.head} if fields[2][1] == "C" else {}
        else:
            stamps[path] = _stamp(project, path)
    excluded = (f"--exclude={pattern}" for pattern in ALWAYS_IGNORED)
    own_state = f"{home()}/".removeprefix(f"{project}/")
    for path in _git(project, "ls-files", "-z", "--others", "--exclude-standard", *excluded):
        if not path.endswith("/") and not path.startswith(own_state):  # The first is another repository.
            stamps[path] = _stamp(project, path)
    return Uncommitted(head, stamps)


def take_baseline(project: Path, now: Uncommitted, copies_file: Path) -> Baseline:
    """Copy the uncommitted files into `copies_file`, the smallest first, until they pass the limit."""
    copies = {}
    files = [(int(stamp.split()[1]), path) for path, stamp in now.stamps.items() if stamp and not path.endswith("/")]
    with copies_file.open("wb") as file:
        for size, path in sorted(files):
            if file.tell() + size > MAX_COPIED_BYTES:
                break
            if found := _read(project, path, now.stamps[path]):
                copies[path] = found[0], file.tell(), len(found[1])
                file.write(found[1])
    return Baseline(str(project), int(time.time()), now.head, now.stamps, copies)


def read_copy(baseline: Baseline, copies_file: Path, path: str) -> tuple[int, bytes] | None:
    """The mode and the content that an uncommitted file had. None if no copy of it was made."""
    if path not in baseline.copies:
        return None
    mode, start, size = baseline.copies[path]
    with copies_file.open("rb") as file:
        return mode, os.pread(file.fileno(), size, start)


def changed_paths(baseline: Baseline, copies_file: Path, now: Uncommitted) -> list[str]:
    """The paths that may differ from the baseline. One that ends in a slash is a submodule on another commit.

    Staging or committing a file does not change it, and nor does writing it again as it was.
    """
    project, suspects = Path(baseline.project), baseline.stamps.keys() | now.stamps.keys()
    if now.head != baseline.head:
        suspects |= set(committed_between(project, baseline.head, now.head))

    def is_unchanged(path: str) -> bool:
        if path not in baseline.stamps or path.endswith("/"):
            return path in now.stamps and now.stamps[path] == baseline.stamps.get(path)
        if (stamp := now.stamps.get(path) or _stamp(project, path)) == baseline.stamps[path]:
            return True
        if not stamp or path not in baseline.copies or int(stamp.split()[1]) != baseline.copies[path][2]:
            return False
        return _read(project, path, stamp) == read_copy(baseline, copies_file, path)

    return sorted(path for path in suspects if not is_unchanged(path))


def committed_between(project: Path, first: str, second: str) -> Iterator[str]:
    rows = _git(project, "diff-tree", "-r", "-z", "--relative", first, second)
    for modes, path in zip(rows[::2], rows[1::2], strict=True):
        yield f"{path}/" if f"{GITLINK:o}" in modes[1:].split()[:2] else path


def _upwards(folder: Path) -> list[Path]:
    return [folder.resolve(), *folder.resolve().parents]


def _git(project: Path, *arguments: str) -> list[str]:
    try:
        # Without this, `status` would write the index, and could make the agent's own git fail on the lock.
        printed = offline_git(project, "--no-optional-locks", *arguments)
    except GitError as error:
        said = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("hint:"))
        raise InputError(f"Git cannot read {project}: {said}") from None
    return os.fsdecode(printed).split("\0")[:-1]


def _stamp(project: Path, path: str) -> str:
    try:
        status = os.lstat(f"{project}/{path}")
    except (FileNotFoundError, NotADirectoryError):
        return _ABSENT
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
        return _ABSENT
    return f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read(project: Path, path: str, stamp: str) -> tuple[int, bytes] | None:
    mode, place = int(stamp.split()[0]), f"{project}/{path}"
    try:
        if stat.S_ISLNK(mode):
            return mode, os.fsencode(os.readlink(place))
        with open(place, "rb", buffering=0) as file:
            return mode, file.readall()
    except OSError:
        return None
