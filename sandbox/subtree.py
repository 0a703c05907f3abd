"""Rewriting a history so that it holds one folder and nothing outside it."""

import re
from pathlib import Path

from ctxagent.sandbox.git import describe_objects, private_git, read_objects

_BRANCH = b"refs/heads/subtree"


def keep_subtree(git_folder: Path, tip: str, prefix: str) -> dict[str, str]:
    """Write new commits whose trees are the folder `prefix`, and map each ancestor of `tip` to its new commit.

    As in `git log -- FOLDER`, a commit that leaves the folder as a parent had it stands for that parent. One from
    before the folder existed is not in the result. Authors, dates and messages stay, so the new ids never vary.
    """
    listing = private_git(git_folder, "rev-list", "--parents", "--topo-order", "--reverse", tip)
    graph = [row.split() for row in listing.decode().splitlines()]
    folder = prefix.removesuffix("/")
    found = describe_objects(git_folder, [f"{commit}:{folder}" for commit, *_ in graph])
    trees = {name.partition(":")[0]: tree.id for name, tree in found.items() if tree.kind == "tree"}

    marks: dict[str, int] = {}
    kept: list[tuple[str, list[int]]] = []
    for commit, *parents in graph:
        if same := next((parent for parent in parents if trees.get(parent) == trees.get(commit)), None):
            if same in marks:
                marks[commit] = marks[same]
        elif parents or commit in trees:
            kept.append((commit, list(dict.fromkeys(marks[parent] for parent in parents if parent in marks))))
            marks[commit] = len(kept)

    texts = read_objects(git_folder, [commit for commit, _ in kept])
    stream = (_commit(mark, texts[old], trees.get(old), parents) for mark, (old, parents) in enumerate(kept, 1))
    private_git(
        git_folder, "fast-import", "--quiet", "--date-format=raw-permissive", "--export-marks=marks", stdin=stream
    )
    new = dict(row.split() for row in (git_folder / "marks").read_text().splitlines())
    return {commit: new[f":{mark}"] for commit, mark in marks.items()}


def _commit(mark: int, original: bytes, tree: str | None, parents: list[int]) -> bytes:
    head, _, message = original.partition(b"\n\n")
    lines = [b"reset " + _BRANCH, b"commit " + _BRANCH, b"mark :%d" % mark]
    lines += re.findall(rb"(?m)^(?:author|committer|encoding) .*", head)
    lines += [b"data %d" % len(message), message]
    lines += [b"%s :%d" % (b"merge" if place else b"from", parent) for place, parent in enumerate(parents)]
    lines.append(b'M 040000 %s ""' % tree.encode() if tree else b"deleteall")
    return b"\n".join(lines) + b"\n\n"
