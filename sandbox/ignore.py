"""Which new files git ignores, and which files the user's patterns name."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from ctxagent.common.errors import InputError
from ctxagent.sandbox.by_products import ALWAYS_IGNORED, BY_PRODUCTS
from ctxagent.sandbox.files import parents


def files_matching(root: Path, patterns: Sequence[str]) -> set[str]:
    """The files under `root` that patterns in .gitignore's syntax name, ignored ones too, but none in a cache."""
    if not patterns:
        return set()
    try:
        wanted = GitIgnoreSpec.from_lines(pattern.removeprefix("./") for pattern in patterns)
    except ValueError as error:
        raise InputError(f"`sandbox.let_in` cannot be read: {error}. Write each pattern as in .gitignore.") from None
    by_products, found = _parse(BY_PRODUCTS), set[str]()
    for parent, folders, files in os.walk(root):
        prefix = f"{parent}/".removeprefix(f"{root}/")
        folders[:] = [name for name in folders if not by_products.match_file(f"{prefix}{name}/")]
        found.update(wanted.match_files(prefix + name for name in files if name != ".git"))
    return found


class IgnoreRules:
    """Nested .gitignore files, by folder. As in git, the nearest one wins, and an ignored folder hides all below."""

    def __init__(self, gitignores: Mapping[str, str]) -> None:
        self._specs = {folder: _parse(text.splitlines()) for folder, text in gitignores.items()}
        self._always = _parse(ALWAYS_IGNORED)
        self._folders: dict[str, bool] = {}

    def ignores(self, path: str, *, folder: bool = False) -> bool:
        parent = posixpath.dirname(path)
        if parent and parent not in self._folders:
            self._folders[parent] = self.ignores(parent, folder=True)
        if parent and self._folders[parent]:
            return True
        name = path + "/" if folder else path
        for home in (*parents(path), ""):
            spec = self._specs.get(home)
            if spec and (verdict := spec.check_file(name[len(home) :].lstrip("/")).include) is not None:
                return verdict
        return self._always.match_file(name)


def _parse(lines: list[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError:  # Git skips a malformed pattern.
        return GitIgnoreSpec.from_lines([line for line in lines if len(lines) > 1 and len(_parse([line]))])
