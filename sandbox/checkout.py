"""The repository that a run is about: a folder of the user's, or a clone of a URL."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.leases import lease_temporary
from ctxagent.common.text import shortened, without_credentials
from ctxagent.sandbox.git import GITLINK, GitError, blobs, head_commit, offline_git, place_in_repository, user_git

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
def open_checkout(
    repo: str | os.PathLike[str], commit: str | None = None, *, history: bool = False
) -> Iterator[Checkout]:
    """Open a folder as it stands, or clone a URL at `commit`, with its `history` if that is asked for."""
    if not is_url(repo):
        folder = Path(repo).expanduser()
        if not os.fspath(repo) or not os.path.isdir(folder):
            problem = "is not a folder" if os.path.exists(folder) else "does not exist"
            raise InputError(f"The repository {os.fspath(repo)!r} {problem}. Give a project's folder, or a git URL.")
        yield Checkout(str(folder.resolve()), folder.resolve(), head_commit(folder), cloned=False)
        return
    work = lease_temporary()
    try:
        yield _clone(str(repo), work.folder / "clone", commit, history)
    finally:
        work.discard()


def submodules_at(folder: Path, commit: str) -> dict[str, str]:
    """The submodules under `folder` that could be checked out with `commit`, nested ones too, and their commits."""
    found: dict[str, str] = {}
    for path, (mode, name) in blobs(offline_git(folder, "ls-tree", "-rz", commit)).items():
        if mode == GITLINK and (folder / path / ".git").exists():
            with contextlib.suppress(GitError):  # It lacks that commit.
                nested = submodules_at(folder / path, name)
                found |= {path: name, **{f"{path}/{inner}": each for inner, each in nested.items()}}
    return found


def check_out_into(folder: Path, commit: str, target: Path) -> None:
    """Write the files that a checkout of `commit` has under `folder` into the new folder `target`."""
    work = lease_temporary()
    try:
        top, prefix = place_in_repository(folder)
        (files := work.folder / "files").mkdir()
        settings = ("core.sparseCheckout=false", "core.splitIndex=false", f"core.hooksPath={os.devnull}")
        git = (f"--work-tree={files}", *(word for setting in settings for word in ("-c", setting)))
        env = {"GIT_INDEX_FILE": str(work.folder / "index")}
        # The whole tree, since the attributes of the folders above count too.
        offline_git(top, *git, "read-tree", "--no-recurse-submodules", commit, env=env)
        entries = blobs(offline_git(folder, "ls-tree", "-rz", "--full-name", commit))
        paths = b"".join(os.fsencode(path) + b"\0" for path, (mode, _) in entries.items() if mode != GITLINK)
        offline_git(top, *git, "checkout-index", "-z", "--stdin", stdin=paths, env=env)
        (files / prefix).mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        (files / prefix).rename(target)
    except GitError as error:
        said = shortened(" ".join(str(error).split()), 300)
        cure = "In a partial clone, check that commit out once, so that git fetches its files."
        raise GitError(f"Could not read the commit {commit} of {folder} ({said}). {cure}") from None
    finally:
        work.discard()


def _clone(url: str, folder: Path, commit: str | None, history: bool) -> Checkout:
    name = without_credentials(url) if url.startswith("http") else url
    depth = [] if history else ["--depth=1"]
    options = ["--quiet", "--single-branch", *depth, "--recurse-submodules", "--shallow-submodules"]
    try:
        user_git(folder.parent, "clone", *options, "--", url, str(folder), env={"GIT_TERMINAL_PROMPT": "0"})
        if commit and commit != head_commit(folder):
            user_git(folder, "fetch", "--quiet", *(depth or ["--tags"]), "--", "origin", commit)
            user_git(folder, "checkout", "--quiet", "--recurse-submodules", "FETCH_HEAD")
    except GitError as error:
        said = without_credentials(" ".join(str(error).split()))
        raise InputError(
            f"Could not clone {name} ({said}). Check the URL, and that `git clone` can reach it."
        ) from None
    return Checkout(name, folder, head_commit(folder), cloned=True)
