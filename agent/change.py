"""Reading the change that `check` examines: a working tree, a branch or a patch file, and the commit that it is on."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxagent.common.diffs import read_patch, touched_paths
from ctxagent.common.errors import InputError
from ctxagent.common.leases import lease_temporary
from ctxagent.common.text import some_of
from ctxagent.sandbox.checkout import is_url, open_checkout
from ctxagent.sandbox.files import Change, read_file, write_file
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.sandbox.patch import apply_patch
from ctxagent.sandbox.snapshot import Snapshot, snapshot_of_commit, take_snapshot

MAX_PATCH_BYTES = 64 << 20

_DEFAULT_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master", "origin/trunk", "trunk")
_DEEPEN = "This clone is shallow. Run `git fetch --unshallow`, or in GitHub Actions check out with `fetch-depth: 0`."


@dataclass(frozen=True)
class ChangeOnBase:
    """`changes` lead from `base`, which is a snapshot of `commit`, to the tree that is examined."""

    repo: str
    commit: str
    base: Snapshot
    changes: list[Change]
    description: str
    notes: list[str]
    secrets: list[str]
    is_trusted: bool


def read_change(
    stack: contextlib.ExitStack,
    repo: str | os.PathLike[str],
    base: str | None,
    patch: str | os.PathLike[str] | bytes | None,
    leave_out: Sequence[Path],
    let_in: Sequence[str],
) -> ChangeOnBase:
    """Find the base, and how the working tree or the patch differs from it. `stack` keeps their files."""
    data = None if patch is None else _read_patch_file(patch)
    if is_url(repo) and data is None:
        raise InputError("A git URL has no change of its own. Give --patch, or clone it and check out the branch.")
    checkout = stack.enter_context(open_checkout(repo, base if is_url(repo) else None))
    if checkout.commit is None:
        raise InputError(f"{checkout.name} is no git repository with a commit, so there is no base. Commit one first.")
    commit, name = (
        (checkout.commit, base or "HEAD")
        if checkout.cloned
        else _find_base(checkout.folder, base, is_patch=data is not None)
    )
    snapshot = snapshot_of_commit(checkout.folder, commit)
    stack.callback(snapshot.close)
    notes, secrets = [f"The base is {commit[:12]} ({name})."], []
    if data is not None:
        changes, subject = _applied(stack, data, snapshot, name), "A patch"
    else:
        tree = take_snapshot(checkout.folder, leave_out, let_in)
        stack.callback(tree.close)
        changes, subject, secrets = _differences(snapshot, tree), "The working tree", tree.secrets
        if tree.withheld:
            said = f"Left out of the change, since they may hold credentials: {some_of(tree.withheld)}."
            notes.append(f"{said} To let one in, pass --let-in PATH.")
    description = (
        f"{subject} of {checkout.folder.name if not checkout.cloned else checkout.name}, checked against {name}"
    )
    return ChangeOnBase(checkout.name, commit, snapshot, changes, description, notes, secrets, not checkout.cloned)


def _find_base(folder: Path, base: str | None, *, is_patch: bool) -> tuple[str, str]:
    """The base's commit, and its name in words."""
    is_shallow = user_git(folder, "rev-parse", "--is-shallow-repository").strip() == b"true"
    if base is not None:
        if commit := _commit_of(folder, base):
            # Else the commits that the base has gained since would look like something that the change takes out.
            fork = commit if is_patch else _merge_base(folder, commit) or commit
            return fork, base if fork == commit else f"the merge base with {base}"
        cure = _DEEPEN if is_shallow else "Give a branch, a tag or a commit, and `git fetch` it if it is a remote's."
        raise InputError(f"--base {base!r} names no commit in {folder}. {cure}")
    branch = next((name for name in _DEFAULT_BRANCHES if _commit_of(folder, name)), None)
    if branch is None:
        if is_shallow or len(set(user_git(folder, "for-each-ref", "--format=%(objectname)", "refs/heads").split())) > 1:
            cure = _DEEPEN if is_shallow else ""
            raise InputError(f"The default branch of {folder} is not known. Name the base with --base. {cure}".strip())
        return _commit_of(folder, "HEAD") or "", "HEAD"
    if commit := _merge_base(folder, branch):
        return commit, f"the merge base with {branch}"
    raise InputError(f"HEAD and {branch} share no commit. {_DEEPEN if is_shallow else 'Name the base with --base.'}")


def _merge_base(folder: Path, other: str) -> str | None:
    with contextlib.suppress(GitError):
        return user_git(folder, "merge-base", "HEAD", other).decode().strip()
    return None


def _commit_of(folder: Path, name: str) -> str | None:
    with contextlib.suppress(GitError, ValueError):
        return user_git(folder, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").decode().strip()
    return None


def _differences(base: Snapshot, tree: Snapshot) -> list[Change]:
    before, after = base.blobs, tree.blobs
    differing = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
    return [Change(path, base.read(path), tree.read(path)) for path in differing]


def _read_patch_file(patch: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(patch, bytes):
        data = patch
    else:
        try:
            with Path(patch).expanduser().open("rb") as file:
                data = file.read(MAX_PATCH_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the patch {os.fspath(patch)}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_PATCH_BYTES:
        raise InputError(f"The patch is over {MAX_PATCH_BYTES >> 20} MB. Check out its branch, and check that.")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # As PowerShell's `>` writes it.
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(b"\xef\xbb\xbf")
    # An editor that gave the headers Windows line ends gave them to every line.
    if re.search(rb"(?m)^\+\+\+ .*\r$", data) and not re.search(rb"(?<!\r)\n", data):
        data = data.replace(b"\r\n", b"\n")
    if data.strip() and not read_patch(data):
        raise InputError("The patch holds no diff. Make one with `git diff` or `git format-patch`.")
    return data


def _applied(stack: contextlib.ExitStack, patch: bytes, base: Snapshot, name: str) -> list[Change]:
    paths = touched_paths(patch)
    for path in paths:
        if not {"", ".", "..", ".git"}.isdisjoint(path.lower().split("/")):
            raise InputError(f"The patch names {path}, which is no file of the project. Remove that part.")
    work = lease_temporary()
    stack.callback(work.discard)
    for path in paths:
        if file := base.read(path):
            write_file(work.folder / path, file)
    try:
        if paths:
            apply_patch(work.folder, patch)
    except GitError as error:
        said = " ".join(str(error).replace("error: ", "").split())[:400]
        raise InputError(
            f"The patch does not apply to {name} ({said}). Nothing was checked. "
            "Name the commit that it was made on with --base."
        ) from None
    changes = [Change(path, base.read(path), read_file(work.folder, path)) for path in paths]
    return [change for change in changes if change.before != change.after]
