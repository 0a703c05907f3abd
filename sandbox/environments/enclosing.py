"""Finding the workspace that a repository is one member of, whose lock file and other members set-up needs."""

import contextlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from ctxagent.sandbox.environments.ecosystem import Ecosystem
from ctxagent.sandbox.environments.tree import Enclosing, Tree, is_inside, is_member, join
from ctxagent.sandbox.files import File, parents, read_file
from ctxagent.sandbox.snapshot import Snapshot, take_snapshot

MOST_LEVELS = 4

_ROOT_MANIFESTS = ("pyproject.toml", "package.json", "pnpm-workspace.yaml", "Cargo.toml", "go.work")
_SHARED_FILES = re.compile(
    r".*[.-]lock(\.\w+)?|.*\.toml|package\.json|go\.work.*|(pnpm-workspace|\.yarnrc)\.ya?ml|\.(npmrc|yarnrc|nvmrc)"
    r"|tsconfig.*\.json|(babel|jest|vite|vitest)\..*|\..*-versions?|rust-toolchain|LICEN[SC]E.*"
)
_SHARED_FOLDERS = ("patches/", ".yarn/patches/", ".yarn/releases/", ".yarn/plugins/", ".cargo/")


def find_enclosing(snapshot: Snapshot, ecosystems: Sequence[Ecosystem]) -> Enclosing | None:
    """Look in the folders above the repository, as far as the root of its git repository."""
    candidates = [ecosystem for ecosystem in ecosystems if ecosystem.MANIFEST in snapshot]
    below = snapshot.source
    for root in snapshot.source.parents[:MOST_LEVELS] if candidates else ():
        if os.path.lexists(below / ".git") or root in (Path.home(), Path("/")):
            break
        member, below = snapshot.source.relative_to(root).as_posix(), root
        manifests = Tree.of({name: file for name in _ROOT_MANIFESTS if (file := _readable(root, name))})
        for ecosystem in candidates:
            if is_member(member, "", ecosystem.workspace_patterns(manifests, "")):
                return Enclosing(ecosystem.NAME, _needed_files(root, member, ecosystem, snapshot), member)
    return None


def _readable(root: Path, name: str) -> File | None:
    return read_file(root, name) if os.access(root / name, os.R_OK) else None


def _needed_files(root: Path, member: str, ecosystem: Ecosystem, own: Snapshot) -> Tree:
    """The shared settings, every member's manifest, and all of the members that this one depends on.

    They come from a snapshot, so that ignored files and files of credentials stay out.
    """
    with contextlib.closing(take_snapshot(root)) as snapshot:
        tree = Tree(snapshot.paths, snapshot.read)
        others = [
            m for m in tree.members("", ecosystem.workspace_patterns(tree, ""), ecosystem.MANIFEST) if m != member
        ]
        names = {folder: ecosystem.package_name(tree, folder) for folder in others}
        needed = [folder for folder, name in names.items() if name is None]
        manifests = [own.text(ecosystem.MANIFEST)]
        for text in manifests:
            words = {_spelling(word) for word in re.findall(r"[\w@/.-]+", text)}
            for folder, name in names.items():
                if folder not in needed and _spelling(name or "") in words:
                    needed.append(folder)
                    manifests.append(tree.text(join(folder, ecosystem.MANIFEST)))
        above = {"", *parents(member)}
        paths = {join(folder, ecosystem.MANIFEST) for folder in others}
        paths.update(path for folder in needed for path in tree.under(folder))
        for path in tree.paths:
            folder, name = posixpath.split(path)
            if path.startswith(_SHARED_FOLDERS) or (folder in above and _SHARED_FILES.fullmatch(name)):
                paths.add(path)
        files = {path: tree.read(path) for path in paths if not is_inside(path, member)}
        return Tree.of({path: File(file.data, file.mode) for path, file in files.items() if file})


def _spelling(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
