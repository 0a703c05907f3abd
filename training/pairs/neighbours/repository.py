"""A repository's functions and configuration files, as text."""

import contextlib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.text import encodable, printable
from ctxagent.evals.tasks.making.functions import Function, Module, last_line
from ctxagent.evals.tasks.making.repository import identifier
from ctxagent.evals.tasks.splits import split_of
from ctxagent.sandbox.checkout import open_checkout
from ctxagent.sandbox.files import SYMLINK
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store.pair import Provenance
from ctxagent.training.pairs.neighbours.twin import TwinOrigin

MAX_FILE_BYTES = 1 << 20

_CONFIG = re.compile(r"\.(toml|cfg|ini|conf|ya?ml|properties)$|(^|/)\w*(conf|config|settings|defaults|constants)\.py$")


@dataclass(frozen=True, slots=True)
class Excerpt:
    """A function from its `def` on, without its outer indentation. Its tree is too large to keep."""

    repo: str
    path: str
    name: str
    first_line: int
    text: str
    siblings: list["Excerpt"] = field(repr=False, compare=False)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @property
    def origin(self) -> TwinOrigin:
        """In the split that `tasks make` gives this function's tasks."""
        address = f"{self.path}::{self.name}"
        provenance = Provenance(place=f"{self.path}:{self.first_line}", repo=self.repo, task=f"{self.repo}/{address}")
        return TwinOrigin(provenance, split_of(address))

    def parsed(self) -> Function | None:
        return next(iter(Module(self.path, f"{self.text}\n".encode()).functions()), None)


@dataclass(frozen=True, slots=True)
class ConfigFile:
    repo: str
    path: str
    text: str

    @property
    def origin(self) -> TwinOrigin:
        return TwinOrigin(
            Provenance(place=self.path, repo=self.repo, task=f"{self.repo}/{self.path}"), split_of(self.path)
        )


def read_repository(repo: str, leave_out: Path) -> Iterator[Excerpt | ConfigFile]:
    """Read a folder or a git URL, without ignored files, links and tests."""
    name = identifier(re.split(r"[/:]", repo.rstrip("/"))[-1].removesuffix(".git"))
    with open_checkout(repo) as checkout, contextlib.closing(take_snapshot(checkout.folder, [leave_out])) as snapshot:
        name = name if checkout.cloned else identifier(checkout.folder.name)
        for path in snapshot.paths:
            is_wanted = (path.endswith(".py") or _CONFIG.search(path)) and not is_test(path) and path.isprintable()
            file = snapshot.read(path) if is_wanted else None
            if file and file.mode != SYMLINK and len(file.data) <= MAX_FILE_BYTES:
                text = printable(file.data.decode("utf-8-sig", errors="replace").replace("\f", ""))
                yield from [ConfigFile(name, encodable(path), text)] if _CONFIG.search(path) else []
                yield from _functions(name, encodable(path), text) if path.endswith(".py") else []


def _functions(repo: str, path: str, text: str) -> list[Excerpt]:
    lines = text.split("\n")
    excerpts: list[Excerpt] = []
    for function in Module(path, text.encode()).functions():
        own = textwrap.dedent("\n".join(lines[function.node.lineno - 1 : last_line(function.node)]))
        excerpts.append(Excerpt(repo, path, function.name, function.node.lineno, own, excerpts))
    return excerpts
