"""A repository's files as the ecosystems read them, with or without a patch. Nothing here runs the project's code."""

import bisect
import json
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from ctxagent.sandbox.files import DIRECTORY, SYMLINK, File, Files

Table = dict[str, Any]

DEEPEST_PROJECT = 3
# A manifest in such a folder belongs to a sample or to someone else, and is not one of the repository's projects.
_NOT_A_PROJECT = re.compile(
    r"(^|/)([._][^/]*|tests?|testing|testdata|e2e|\w*fixtures?|examples?|samples?|demos?|docs?|documentation|website"
    r"|vendor(ed)?|third.?party|external|extern|deps|templates?|bench(es|marks?)?|fuzz(ing)?|playgrounds?"
    r"|node_modules|site-packages|[^/]*\{\{[^/]*)(/|$)"
)
_MOST_LINKS = 4


@dataclass(frozen=True)
class Enclosing:
    """The workspace that the repository is a member of, with only the files that set-up needs."""

    ecosystem: str
    tree: "Tree"
    member: str
    """The repository's folder in `tree`."""


class Tree:
    """`paths` are sorted. A malformed manifest reads as an empty one, since it may be the bug that is to be fixed."""

    def __init__(
        self, paths: list[str], read: Callable[[str], File | None], enclosing: Enclosing | None = None
    ) -> None:
        self.paths = paths
        self.read = read
        self.enclosing = enclosing
        self._known = set(paths)
        self._tables: dict[str, Table] = {}
        self._endings: dict[tuple[str, ...], list[str]] = {}

    @classmethod
    def of(cls, files: Mapping[str, File]) -> Self:
        return cls(sorted(files), files.get)

    def patched(self, patch: Files) -> "Tree":
        present = {path for path, file in patch.items() if file and file.mode != DIRECTORY}
        paths = sorted(self._known.difference(patch) | present)
        return Tree(paths, lambda path: patch[path] if path in patch else self.read(path), self.enclosing)

    def __contains__(self, path: str) -> bool:
        return path in self._known

    def text(self, path: str) -> str:
        """The file's text with plain line ends, or "" if there is none. Links inside the tree are followed."""
        for _ in range(_MOST_LINKS):
            if path not in self._known or not (file := self.read(path)):
                break
            if file.mode != SYMLINK:
                encoding = "utf-16" if file.read(0, 2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
                return file.data.decode(encoding, errors="replace").replace("\r\n", "\n")
            path = join(posixpath.dirname(path), file.data.decode(errors="replace"))
        return ""

    def toml(self, path: str) -> Table:
        return self._parsed(path, tomllib.loads)

    def json(self, path: str) -> Table:
        return self._parsed(path, json.loads)

    def is_malformed(self, path: str) -> bool:
        """Whether this is a TOML or JSON file that has content, none of which can be understood."""
        if path.endswith((".json", "Pipfile.lock")):
            parsed = self.json(path)
        elif path.endswith((".toml", "Pipfile", ".lock")) and not path.endswith(("yarn.lock", "bun.lock")):
            parsed = self.toml(path)
        else:
            return False
        return not parsed and bool(re.sub(r"(?m)^\s*#.*", "", self.text(path)).strip("{} \t\n"))

    def under(self, folder: str) -> list[str]:
        return _under(self.paths, folder)

    def sources(self, folder: str, *suffixes: str) -> list[str]:
        return _under(self.ending(*suffixes), folder)

    def ending(self, *suffixes: str) -> list[str]:
        if suffixes not in self._endings:
            self._endings[suffixes] = [path for path in self.paths if path.endswith(suffixes)]
        return self._endings[suffixes]

    def first(self, folder: str, *names: str) -> str | None:
        """The first of these names that is a file in `folder`."""
        return next((name for name in names if join(folder, name) in self._known), None)

    def project_folders(self, *manifests: str) -> list[str]:
        """The folders that hold one of these manifests and look like the team's own projects, from the top down."""
        folders = {folder for folder, name in self._shallow if name in manifests and not _NOT_A_PROJECT.search(folder)}
        return sorted(folders, key=lambda folder: (bool(folder), folder.count("/"), folder))

    def members(self, root: str, patterns: Iterable[str], manifest: str) -> list[str]:
        """The folders that a workspace's patterns name and that have a manifest. `!` excludes."""
        patterns = list(patterns)
        folders = [posixpath.dirname(path) for path in self.ending(f"/{manifest}")] if patterns else []
        return [folder for folder in folders if folder != root and is_member(folder, root, patterns)]

    @cached_property
    def _shallow(self) -> list[tuple[str, str]]:
        parts = (path.rpartition("/") for path in self.paths if path.count("/") <= DEEPEST_PROJECT)
        return [(folder, name) for folder, _, name in parts]

    def _parsed(self, path: str, parse: Callable[[str], object]) -> Table:
        if path not in self._tables:
            try:
                self._tables[path] = table(parse(self.text(path)))
            except (ValueError, RecursionError):
                self._tables[path] = {}
        return self._tables[path]


def _under(paths: list[str], folder: str) -> list[str]:
    first, last = (bisect.bisect_left(paths, folder + mark) for mark in "/0")  # "0" is the character after "/".
    return paths[first:last] if folder else paths


def is_member(folder: str, root: str, patterns: list[str]) -> bool:
    def matches(pattern: str) -> bool:
        pattern = join(root, pattern)
        return fnmatchcase(folder, pattern) and ("**" in pattern or folder.count("/") == pattern.count("/"))

    excluded = any(matches(pattern[1:]) for pattern in patterns if pattern.startswith("!"))
    return not excluded and any(map(matches, patterns))


def outermost(folders: list[str]) -> list[str]:
    """Those of the folders that lie in no other."""
    return [folder for folder in folders if not any(is_inside(folder, other) for other in folders)]


def is_inside(path: str, folder: str) -> bool:
    return path != folder and (not folder or path.startswith(f"{folder}/"))


def join(folder: str, name: str) -> str:
    """A normalised path, in which the root is ""."""
    path = posixpath.normpath(posixpath.join(folder, name))
    return "" if path == "." else path


def table(value: object, *keys: str) -> Table:
    """The table that these keys lead to. It is empty if anything else stands there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def tables(value: object) -> list[Table]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list | tuple) else []
