"""The git repository and commit that tasks point at. It must outlast the run, since tasks hold no tree."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.home import state_dir
from ctxagent.common.leases import lease_temporary, publish
from ctxagent.common.text import without_credentials
from ctxagent.evals.tasks.making.functions import Function, Module
from ctxagent.sandbox.checkout import is_url, open_checkout
from ctxagent.sandbox.git import GitError, head_commit, private_git, user_git
from ctxagent.sandbox.snapshot import take_snapshot


@dataclass(frozen=True)
class SourceRepo:
    """A repository at one commit. Its `name` is safe in a task's id."""

    name: str
    folder: Path
    commit: str
    trusted: bool = True


def open_source(repo: str | os.PathLike[str], out: Path, listener: Listener) -> SourceRepo:
    if is_url(repo):
        listener(Notice("Cloning the repository", transient=True))
        return _clone(str(repo))
    with open_checkout(repo) as checkout:
        folder, commit = checkout.folder, checkout.commit
    if commit is None or not (folder / ".git").exists():
        return _copy(folder, out)
    but_out = [f":(exclude,literal){out.relative_to(folder)}"] if out.is_relative_to(folder) else []
    if user_git(folder, "--no-optional-locks", "status", "--porcelain", "--", ".", *but_out):
        listener(Notice(f"Tasks are made from the commit {commit[:10]}. Uncommitted changes are left out."))
    return SourceRepo(identifier(folder.name), folder, commit)


def function_at(folder: Path, commit: str, address: str) -> Function | None:
    """Read the function `path::qualified.name` as a commit has it, if it does."""
    path, _, name = address.rpartition("::")
    try:
        module = Module(path, user_git(folder, "cat-file", "blob", f"{commit}:{path}"))
    except GitError:
        return None
    return next((function for function in reversed(module.functions()) if function.name == name), None)


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip(".-")[:60] or "x"


def _copy(folder: Path, out: Path) -> SourceRepo:
    name = identifier(folder.name)
    with contextlib.closing(take_snapshot(folder, [out])) as snapshot:
        target = state_dir("sources") / f"{name}-{snapshot.digest[:16]}"
        if not target.exists():
            building = lease_temporary()
            shutil.copytree(snapshot.root, building.folder, symlinks=True, dirs_exist_ok=True)
            shutil.copytree(snapshot.git.start().result().folder, building.folder / ".git", dirs_exist_ok=True)
            publish(building, target).release()
    return SourceRepo(name, target, private_git(target, "rev-parse", "HEAD").decode().strip())


def _clone(url: str) -> SourceRepo:
    shown = without_credentials(url) if url.startswith("http") else url
    name = identifier(re.split(r"[/:]", shown.rstrip("/"))[-1].removesuffix(".git"))
    target = state_dir("sources", f"{name}-{digest(os.fsencode(shown), 16)}")
    private_git(target, "init", "--quiet", "--template=")
    try:
        # A fetch, unlike a clone, does not store the URL with its credentials.
        fetch = ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--update-shallow"]
        user_git(target, *fetch, "--", url, "+HEAD:refs/latest", env={"GIT_TERMINAL_PROMPT": "0"})
    except GitError as error:
        said = without_credentials(" ".join(str(error).split()))
        raise InputError(
            f"Could not clone {shown} ({said}). Check the URL, and that `git clone` can reach it."
        ) from None
    private_git(target, "update-ref", "HEAD", "refs/latest")
    commit = head_commit(target) or ""
    private_git(target, "update-ref", f"refs/kept/{commit}", commit)  # Earlier tasks survive a forced push.
    return SourceRepo(name, target, commit, trusted=False)
