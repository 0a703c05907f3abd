"""Writing a patch into a checkout, for `solve --apply` and for `ctxagent apply`."""

import contextlib
import os
import posixpath
import secrets
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ctxagent.agent.delivery.later_rounds import missing_part
from ctxagent.agent.delivery.merge import Bases, Conflict, Merge, merge_patch
from ctxagent.agent.delivery.transaction import Disturbed, Stamp, Steps, settle_all, stamp_of, transaction
from ctxagent.agent.events import Listener
from ctxagent.agent.first_base import find_base
from ctxagent.agent.result import Result
from ctxagent.agent.run_folder import PATCH_NAME, output_paths
from ctxagent.common.diffs import touched_paths
from ctxagent.common.digests import digest
from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.events import Notice, ignore
from ctxagent.common.home import home, state_dir
from ctxagent.common.leases import lease_temporary
from ctxagent.sandbox.checkout import is_url, open_checkout
from ctxagent.sandbox.files import (
    EXECUTABLE,
    SYMLINK,
    File,
    ProjectFile,
    git_mode,
    is_folder,
    parents,
    read_file,
    write_file,
)
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.sandbox.snapshot import Snapshot, earlier_snapshot
from ctxagent.store.trajectory import Revision
from ctxagent.store.trajectory_file import read_trajectory

_USUAL_MODES = (0o100644, 0o100755, 0o120777, 0o120755)


def apply_to(folder: Path, patch: bytes, bases: Bases) -> list[str]:
    """Apply the whole patch or none of it. Returns the files in which it was merged with other changes."""
    work = lease_temporary()
    stage = _staging_folder(folder)
    try:
        with transaction(state_dir("applying"), folder, stage) as steps:
            # The stamps come first, so that a change made while the files are being read is noticed too.
            stamps = {path: stamp_of(folder / path) for path in touched_paths(patch) if read_file(folder, path)}
            merge = merge_patch(patch, folder, bases, work.folder)
            _stage_files(merge, folder, stamps, stage, steps)
            _plan_folders(merge, folder, steps)
    except Disturbed as error:
        raise Conflict(str(error)) from None
    except OSError as error:
        raise CtxagentError(f"{error.strerror}: {error.filename or folder}") from None
    finally:
        work.discard()
    return merge.shared


def apply_round(folder: Path, run: Path, revision: Revision, patch: bytes, base: Snapshot) -> list[str]:
    """The same for the patch of the later round in `run`. What `folder` has of an earlier round is replaced."""
    part, files = missing_part(run, revision, patch, base, folder)
    return apply_to(folder, part, lambda path: [files.get(path)]) if part else []


def apply_run(run: Path, repo: str | None, listener: Listener) -> Path:
    """Apply a stored run's patch to `repo`, or else to the folder that it was made from. Returns that folder."""
    trajectory, file = read_trajectory(run), run / PATCH_NAME
    start, end = trajectory.start, trajectory.end
    patch = file.read_bytes() if file.is_file() else None
    if not end or patch is None or not (patch or start.revision):  # An empty round takes the earlier patch back.
        raise InputError(f"The run in {run} has no patch. `ctxagent solve --resume` continues one that has not ended.")
    if end.patch_sha256 not in (None, digest(patch)):
        raise InputError(f"{file} is not the patch that the run made. If you changed it, apply it with `git apply`.")
    if repo and is_url(repo):
        raise InputError("--repo must be a checkout of yours, and not a URL. Clone it first.")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(open_checkout(repo or ("." if is_url(start.repo) else start.repo))).folder
        undo_unfinished(folder, listener)
        if snapshot := earlier_snapshot(Path(start.repo), start.tree):
            stack.callback(snapshot.close)
        elif start.revision:
            snapshot = find_base(stack, folder, start, output_paths(run), (), ignore)

        def bases(path: str) -> Iterator[File | None]:
            yield snapshot.read(path) if snapshot else None
            yield read_file(folder, path)
            with contextlib.suppress(GitError):
                yield File(user_git(folder, "cat-file", "--filters", "--end-of-options", f"{start.commit}:./{path}"))

        try:
            if start.revision and snapshot:
                merged = apply_round(folder, run, start.revision, patch, snapshot)
            else:
                merged = apply_to(folder, patch, bases)
            report_merged(merged, listener)
        except CtxagentError as error:
            raise InputError(f"Could not apply the patch: {error}. {folder} is as it was.") from None
    return folder


def apply_command(result: Result) -> str:
    """What the user can type to get the effect of `--apply`."""
    ours = Path(sys.executable).with_name("ctxagent")
    found = shutil.which("ctxagent")
    is_on_path = not ours.exists() or (found is not None and ours.samefile(found))
    return shlex.join(["ctxagent" if is_on_path else str(ours), "apply", str(result.out)])


def report_merged(paths: list[str], listener: Listener) -> None:
    if paths:
        listener(Notice(f"Merged with your own changes to {', '.join(paths)}. The proof ran without those."))


def undo_unfinished(folder: Path, listener: Listener) -> None:
    """Put back a checkout that was being patched when its machine went down."""
    try:
        if settle_all(home() / "applying", folder):
            listener(Notice("A patch had been left half applied in this checkout. It is undone now."))
    except Disturbed as error:
        raise InputError(f"{error}.") from None


def _staging_folder(folder: Path) -> Path:
    """A rename cannot leave its disk. Inside `.git`, it is also out of the way of `git clean` and of editors."""
    name = f".ctxagent-apply-{secrets.token_hex(4)}"
    git = folder / ".git"
    is_usable = is_folder(git) and not os.path.ismount(git) and os.access(git, os.W_OK)
    return git / name if is_usable else folder / name


def _stage_files(merge: Merge, folder: Path, stamps: dict[str, Stamp], stage: Path, steps: Steps) -> None:
    taken = {path: stage / f"old-{number}" for number, path in enumerate(merge.files) if path in stamps}
    steps.taken += [(str(folder / path), str(staged), stamps[path]) for path, staged in taken.items()]
    moved = set(merge.moves.values())
    deleted = [path for path in taken if merge.files[path] is None and path not in moved]
    # Only where permissions are unusual does it matter which deleted file a new one continues.
    guarded = {path: ProjectFile(folder, path) for path in deleted if stamps[path][0] not in _USUAL_MODES}
    for number, (path, file) in enumerate(merge.files.items()):
        if file is None:
            continue
        earlier = merge.moves.get(path) or (path if path in taken else _predecessor(path, file, guarded))
        if earlier and path in merge.moves and git_mode(stamps[earlier][0]) == file.mode:
            steps.placed.append((str(folder / path), str(taken[earlier]), stamps[earlier]))
            continue
        write_file(staged := stage / f"new-{number}", file)
        if file.mode != SYMLINK:
            with staged.open("rb") as written:
                os.fsync(written.fileno())
            if earlier and not (folder / earlier).is_symlink():
                _copy_permissions(folder / earlier, staged, file.mode)
        steps.placed.append((str(folder / path), str(staged), stamp_of(staged)))


def _predecessor(path: str, file: File, deleted: Mapping[str, File]) -> str | None:
    """A file that was moved and changed shows as a deletion and a new file. They share their name or most lines."""
    lines = set(file.data.splitlines()) if deleted else set()
    alike = (
        old for old, was in deleted.items() if 2 * len(lines.intersection(was.data.splitlines())) >= len(lines) > 0
    )
    return next((old for old in deleted if posixpath.basename(old) == posixpath.basename(path)), None) or next(
        alike, None
    )


def _copy_permissions(original: Path, new: Path, mode: int) -> None:
    """Owner, permissions and access lists stay. Only whether the file is executable follows the patch."""
    status = original.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(PermissionError):  # Only root can give a file away.
            os.chown(new, owner, group)
    shutil.copystat(original, new)
    os.utime(new)
    if git_mode(status.st_mode) != mode:
        permissions = stat.S_IMODE(status.st_mode)
        new.chmod(permissions | (permissions & 0o444) >> 2 if mode == EXECUTABLE else permissions & ~0o111)


def _plan_folders(merge: Merge, folder: Path, steps: Steps) -> None:
    leaving = {path for path, file in merge.files.items() if file is None}
    arriving = [path for path, file in merge.files.items() if file]
    made: dict[str, int | None] = {}
    for path in arriving:
        origins = list(parents(merge.moves.get(path, "")))
        for depth, parent in reversed(list(enumerate(parents(path)))):
            is_gone = parent in leaving or posixpath.dirname(parent) in made or not os.path.lexists(folder / parent)
            if is_gone and parent not in made:
                made[parent] = stat.S_IMODE((folder / origins[depth]).stat().st_mode) if depth < len(origins) else None
            elif not is_gone and not is_folder(folder / parent):
                raise Conflict(f"the patch needs the folder {parent}, where a file or a link stands")
        if posixpath.dirname(path) not in made and is_folder(folder / path):
            steps.removed_folders += _emptied(folder, path, leaving)
    steps.made_folders += [(str(folder / path), permissions) for path, permissions in made.items()]
    emptied = {parent for path in leaving for parent in parents(path)}
    emptied = {path for path in emptied if merge.files.keys().isdisjoint([path, *parents(path)])}
    steps.emptied_folders += [str(folder / path) for path in sorted(emptied, reverse=True)]


def _emptied(folder: Path, path: str, leaving: set[str]) -> Iterator[tuple[str, int]]:
    """The folders at and under `path`, innermost first, which must hold nothing but files that are `leaving`."""
    for entry in (folder / path).iterdir():
        if is_folder(entry):
            yield from _emptied(folder, f"{path}/{entry.name}", leaving)
        elif f"{path}/{entry.name}" not in leaving:
            raise Conflict(f"the patch turns a folder into a file, and the folder still holds {path}/{entry.name}")
    yield str(folder / path), stat.S_IMODE((folder / path).stat().st_mode)
