"""The repository that a run is about: a folder of the user's, or a clone of a URL."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.leases import lease_temporary
from ctxagent.common.text import without_credentials
from ctxagent.sandbox.git import GitError, head_commit, user_git

_URL = re.compile(r"(https?|ssh|git|file)://|[\w.-]+@[\w.-]+:")


@dataclass(frozen=True)
class Checkout:
    """`name` is the folder's absolute path, or the URL without its credentials."""

    name: str
    folder: Path
    commit: str | None
    cloned: bool

    def origin(self) -> str | None:
        """The URL as it was configured, before any `insteadOf` rewrites it."""
        try:
            return user_git(self.folder, "config", "--get", "remote.origin.url").decode().strip()
        except GitError:
            return None


def is_url(repo: str | os.PathLike[str]) -> bool:
    return isinstance(repo, str) and _URL.match(repo) is not None


@contextlib.contextmanager
def open_checkout(repo: str | os.PathLike[str], commit: str | None = None) -> Iterator[Checkout]:
    """Open a folder as it stands, or clone a URL at `commit`."""
    if not is_url(repo):
        folder = Path(repo).expanduser()
        if not os.fspath(repo) or not os.path.isdir(folder):
            problem = "is not a folder" if os.path.exists(folder) else "does not exist"
            raise InputError(f"The repository {os.fspath(repo)!r} {problem}. Give a project's folder, or a git URL.")
        yield Checkout(str(folder.resolve()), folder.resolve(), head_commit(folder), cloned=False)
        return
    work = lease_temporary()
    try:
        yield _clone(str(repo), work.folder / "clone", commit)
    finally:
        work.discard()


def _clone(url: str, folder: Path, commit: str | None) -> Checkout:
    name = without_credentials(url) if url.startswith("http") else url
    options = ["--quiet", "--depth=1", "--recurse-submodules", "--shallow-submodules"]
    try:
        user_git(folder.parent, "clone", *options, "--", url, str(folder), env={"GIT_TERMINAL_PROMPT": "0"})
        if commit and commit != head_commit(folder):
            user_git(folder, "fetch", "--quiet", "--depth=1", "--", "origin", commit)
            user_git(folder, "checkout", "--quiet", "--recurse-submodules", "FETCH_HEAD")
    except GitError as error:
        said = without_credentials(" ".join(str(error).split()))
        raise InputError(
            f"Could not clone {name} ({said}). Check the URL, and that `git clone` can reach it."
        ) from None
    return Checkout(name, folder, head_commit(folder), cloned=True)
