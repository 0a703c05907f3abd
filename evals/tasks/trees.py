"""A task's files: as its source has them, and as the agent gets them."""

import os
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ctxagent.common.diffs import patch_bytes, read_patch, touched_paths
from ctxagent.common.errors import InputError
from ctxagent.common.leases import temporary_folder
from ctxagent.evals.tasks.making.functions import Module
from ctxagent.evals.tasks.sdists import unpack_sdist
from ctxagent.sandbox.copying import copy_files
from ctxagent.sandbox.files import SYMLINK, Change, File, git_mode
from ctxagent.sandbox.git import GitError, place_in_repository, user_git
from ctxagent.sandbox.patch import apply_patch, make_patch
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot, take_snapshot
from ctxagent.store.task import Task

_FILE_TIME = 1_700_000_000


def source_snapshot(task: Task, leave_out: Sequence[Path] = ()) -> Snapshot:
    """Snapshot the tree of a task that has an `sdist` or a `path`, before any planted bug."""
    if sdist := task.sdist:
        key = (sdist, task.sdist_sha256 or (os.path.isfile(sdist) and os.stat(sdist).st_mtime_ns))
        return built_snapshot(key, lambda tree: unpack_sdist(sdist, task.sdist_sha256, tree), source=None, lasting=True)
    folder = Path(task.path or "")
    if not folder.is_dir():
        raise InputError(f"`path`: there is no folder {folder} on this machine.")
    if commit := _resolve(folder, task.base_commit):
        key = (str(folder), commit)
        return built_snapshot(key, lambda tree: export_commit(folder, commit, tree), source=folder, lasting=False)
    if task.origin and task.base_commit:
        raise InputError(
            f"`base_commit`: {folder} has no commit {task.base_commit}. Fetch it, or make the tasks again."
        )
    return take_snapshot(folder, leave_out)


def lacks_base_commit(task: Task) -> bool:
    """Whether the task's repository lacks its commit, as when a row names upstream's beside a local copy."""
    folder = Path(task.path or "")
    return bool(
        task.path and task.base_commit and (folder / ".git").exists() and not _resolve(folder, task.base_commit)
    )


def image_snapshot(image_id: str, export: Callable[[Path], None]) -> Snapshot:
    """Snapshot an image's tree, which `export` writes into a tar file."""

    def fill(tree: Path) -> None:
        export(archive := tree.with_name("tree.tar"))
        with tarfile.open(archive) as opened:
            opened.extractall(tree, filter="tar")
        archive.unlink()

    return built_snapshot(image_id, fill, source=None, lasting=False)


def agent_snapshot(task: Task, source: Snapshot) -> Snapshot:
    """Plant the bug and drop what is hidden. The tree is committed afresh, so git holds no sound code."""

    def fill(tree: Path) -> None:
        broken = patched_files(source, task.bug_patch, "bug_patch")
        for path, _, name in (test.partition("::") for test in task.hidden_tests):
            if file := broken.get(path) or source.read(path):
                broken[path] = File(Module(path, file.data).without(name), file.mode)
        # In one order and with one time, or `ls -t` would point at the bug.
        for path in sorted({*source.paths, *broken} - set(task.hidden_files)):
            if file := broken[path] if path in broken else source.read(path):
                _write(tree / path, file)

    key = source.digest, task.bug_patch, task.hidden_files, task.hidden_tests
    return built_snapshot(key, fill, source=source.source, lasting=False)


def patched_files(source: Snapshot, patch: str, field: str) -> dict[str, File | None]:
    """The files that one of the task's patches touches, as it leaves them."""
    # A section that only says that a binary file differs cannot be applied. `image_assets` brings such files.
    patch = "".join(file.text for file in read_patch(patch) if not file.lacks_content)
    paths = touched_paths(patch)
    if not paths:
        return {}
    with temporary_folder() as work:
        copy_files(source.root, [path for path in paths if path in source], work)
        _apply(work, patch, field)
        return {path: _read(work / path) for path in paths}


def gold_patch(task: Task, source: Snapshot) -> str:
    if task.patch or not task.bug_patch:
        return task.patch
    broken = patched_files(source, task.bug_patch, "bug_patch")
    return make_patch([Change(p, file, source.read(p)) for p, file in broken.items()]).decode(errors="surrogateescape")


def export_commit(repo: Path, commit: str, target: Path) -> None:
    """Write a commit's files. Unlike `git archive`, keep those marked `export-ignore`, as tests often are."""
    with temporary_folder() as work:
        env = {"GIT_INDEX_FILE": str(work / "index")}
        top, prefix = place_in_repository(repo)
        user_git(top, "read-tree", f"{commit}:{prefix}", env=env)
        user_git(top, "-c", "core.autocrlf=false", "checkout-index", "--all", f"--prefix={target.resolve()}/", env=env)


def _resolve(folder: Path, commit: str) -> str | None:
    try:
        found = commit and user_git(folder, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    except GitError:
        return None
    return found.decode().strip() if isinstance(found, bytes) else None


def _apply(folder: Path, patch: str, field: str) -> None:
    try:
        apply_patch(folder, patch_bytes(patch))
    except GitError as error:
        raise InputError(f"`{field}` does not apply to the task's tree ({' '.join(str(error).split())}).") from None


def _write(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.mode == SYMLINK:
        path.symlink_to(os.fsdecode(file.data))
    else:
        path.write_bytes(file.data)
        path.chmod(file.mode & 0o777)
    os.utime(path, (_FILE_TIME, _FILE_TIME), follow_symlinks=False)


def _read(path: Path) -> File | None:
    mode = git_mode(path.lstat().st_mode) if os.path.lexists(path) else None
    if mode is None or (path.is_dir() and not path.is_symlink()):
        return None
    return File(os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes(), mode)
