"""The policy registry: versions that never change, and one file that says which of them is served."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.files import flush, remove_tree
from ctxagent.common.home import home, state_dir
from ctxagent.common.records import updated
from ctxagent.store.policy import Lineage, Promotion, Promotions
from ctxagent.store.records import read_record, write_record

LINEAGE_NAME = "lineage.json"


class DamagedPolicyError(CtxagentError):
    """Neither copy of one of its files is what was stored."""


class OvertakenError(CtxagentError):
    """Another policy was promoted meanwhile."""


class Registry:
    """Each version's files are kept twice, so that one damaged copy can be mended from the other."""

    def __init__(self) -> None:
        self.root = home() / "policies"

    def folder(self, policy: str) -> Path:
        return self.root / policy

    def versions(self) -> list[Lineage]:
        names = [path.name for path in self.root.glob("v[0-9]*") if path.name[1:].isdecimal()]
        return [self.lineage(name) for name in sorted(names, key=lambda name: int(name[1:]))]

    def lineage(self, policy: str) -> Lineage:
        if policy[:1] == "v" and policy[1:].isdecimal():
            for folder in (self.folder(policy), self._spare(policy)):
                if found := read_record(Lineage, folder / LINEAGE_NAME):
                    return found
        raise InputError(f"There is no policy {policy!r}. `ctxagent policy list` shows those that there are.")

    def is_pruned(self, policy: str) -> bool:
        return (self.folder(policy) / "pruned").exists()

    def promotions(self) -> Promotions:
        return read_record(Promotions, self.root / "promotions.json") or Promotions()

    def add(self, source: Path, lineage: Lineage) -> Lineage:
        """Copies the files of `source`. Adding them again with the same night and kind returns the first version."""
        files = digests(source)
        with self._locked():
            known = self.versions()
            for each in known:
                if (each.files, each.night, each.kind) == (files, lineage.night, lineage.kind):
                    return each
            name = f"v{int(known[-1].id[1:]) + 1 if known else 0}"
            added = updated(lineage, id=name, files=files)
            # The spare goes first: a version exists once its own folder does.
            for target in (self._spare(name), self.folder(name)):
                self._publish(source, added, target)
        return added

    def mended(self, policy: str, only: str | None = None) -> Path:
        """Its folder, with every file as it was stored, or `only` that one."""
        if self.is_pruned(policy):
            raise DamagedPolicyError(f"The files of {policy} have been pruned. Choose one that is still kept.")
        for name, digest in self.lineage(policy).files.items():
            if only not in (None, name):
                continue
            own, spare = self.folder(policy) / name, self._spare(policy) / name
            whole = [path for path in (own, spare) if _digest(path) == digest]
            if not whole:
                raise DamagedPolicyError(f"Both copies of {own} are damaged. Restore one from a backup.")
            if own not in whole:
                _copy(spare, own)
            elif spare not in whole:
                with contextlib.suppress(OSError):  # A full disk must not keep a sound policy from being served.
                    _copy(own, spare)
        return self.folder(policy)

    def served(self) -> Promotion | None:
        """The current promotion, with its files mended. One that is past mending is rolled back."""
        while current := self.promotions().current:
            try:
                self.mended(current.policy)
                return current
            except DamagedPolicyError:
                if len(current.line) == 1:
                    raise
                with contextlib.suppress(OvertakenError):
                    self._switch(current, current.line[:-1], "damage")
        return None

    def promote(self, policy: str, cause: Literal["night", "promote"], over: Promotion | None) -> Promotion:
        """Raises OvertakenError unless `over` is still the current one."""
        lineage = self.lineage(policy)
        self.mended(policy)
        line = over.line if over else []
        if line and self.lineage(line[-1]).base != lineage.base:
            if self.lineage(line[-1]).kind != "start":
                raise InputError(
                    f"{policy} is an adapter on {lineage.base}, and the served {line[-1]} is on another model. "
                    "Roll back to the start first, or keep each model in its own CTXAGENT_HOME."
                )
            line = []
        return self._switch(over, [*(line or filter(None, [lineage.root])), policy], cause)

    def roll_back(self) -> Promotion | None:
        """From the start it goes back to no policy at all, as before the first promotion."""
        if not (current := self.promotions().current):
            raise InputError("There is no promotion to roll back. `ctxagent policy list` shows what is served.")
        if len(current.line) == 1:
            with self._locked():
                self._update(is_off=True)
            return None
        self.mended(current.line[-2])
        return self._switch(current, current.line[:-1], "rollback")

    def remember_server(self, url: str | None) -> None:
        with self._locked():
            if self.promotions().server != url:
                self._update(server=url)

    def prune(self, newest: int, also_keep: set[str], retire_after: float) -> list[str]:
        """Starts stay, and so do the served policy, its predecessor, and any that a server may still hold."""
        with self._locked():
            promotions, versions = self.promotions(), self.versions()
            kept = {each.policy for each in promotions.in_service(datetime.now(UTC), retire_after)}
            kept |= {*(promotions.current.line[-2:] if promotions.current else ()), *also_keep}
            old = [each for each in versions[: max(0, len(versions) - newest)] if each.kind != "start"]
            pruned = [each for each in old if each.id not in kept and self._spare(each.id).exists()]
            for each in pruned:
                (self.folder(each.id) / "pruned").touch()
                for name in each.files:
                    (self.folder(each.id) / name).unlink(missing_ok=True)
                remove_tree(self._spare(each.id))
        return [each.id for each in pruned]

    def _switch(
        self, over: Promotion | None, line: list[str], cause: Literal["night", "promote", "rollback", "damage"]
    ) -> Promotion:
        with self._locked():
            promotions = self.promotions()
            if promotions.current != over:
                raise OvertakenError("The served policy was changed meanwhile. See `ctxagent policy list`.")
            later = [each.at + timedelta(seconds=1) for each in promotions.history[-1:]]
            new = Promotion(line=line, at=max([datetime.now(UTC).replace(microsecond=0), *later]), cause=cause)
            self._update(history=[*promotions.history, new], is_off=False)
        return new

    def _update(self, **fields: object) -> None:
        write_record(self.root / "promotions.json", updated(self.promotions(), **fields), spare=True)

    def _publish(self, source: Path, lineage: Lineage, target: Path) -> None:
        partial = self.root / ".adding"
        for stale in (partial, target):
            remove_tree(stale)
        try:
            for name in lineage.files:
                _copy(source / name, partial / name)
            write_record(partial / LINEAGE_NAME, lineage, spare=True)
            target.parent.mkdir(exist_ok=True)
            partial.rename(target)
            flush(target.parent)
        finally:
            remove_tree(partial)

    def _spare(self, policy: str) -> Path:
        return self.root / "spare" / policy

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(state_dir("policies"), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def digests(folder: Path) -> dict[str, str]:
    return {path.name: _digest(path) for path in sorted(folder.glob("*")) if path.is_file()}


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        shutil.copyfile(source, partial)
        partial.chmod(0o444)
        flush(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
