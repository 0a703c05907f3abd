"""The policy registry: versions that never change, and one file that says which of them is served."""

import contextlib
import logging
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from ctxagent.common.digests import digest_of_file
from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.files import flush, locked, remove_tree
from ctxagent.common.home import home, state_dir
from ctxagent.common.records import updated
from ctxagent.store.config import ModelConfig
from ctxagent.store.config_sources import with_trained_form
from ctxagent.store.policy import Lineage, Promotion, PromotionCause, Promotions
from ctxagent.store.records import read_record, write_record

LINEAGE_NAME = "lineage.json"

log = logging.getLogger(__name__)


class DamagedPolicyError(CtxagentError):
    """One of a version's files is missing, or is not what was stored."""


class OvertakenError(CtxagentError):
    """Another policy was promoted meanwhile."""


class Registry:
    """The `policies/` of the state folder. A version's files are checked against their digests before each use."""

    def __init__(self) -> None:
        self.root = home() / "policies"

    def folder(self, policy: str) -> Path:
        return self.root / policy

    def versions(self) -> list[Lineage]:
        """Read every version's lineage, the oldest first."""
        names = [path.name for path in self.root.glob("v[0-9]*") if path.name[1:].isdecimal()]
        return [self.lineage(name) for name in sorted(names, key=lambda name: int(name[1:]))]

    def lineage(self, policy: str) -> Lineage:
        is_version = policy[:1] == "v" and policy[1:].isdecimal()
        if is_version and (found := read_record(Lineage, self.folder(policy) / LINEAGE_NAME)):
            return found
        raise InputError(f"There is no policy {policy!r}. `ctxagent policy list` shows those that there are.")

    def is_pruned(self, policy: str) -> bool:
        return (self.folder(policy) / "pruned").exists()

    def promotions(self) -> Promotions:
        return read_record(Promotions, self.root / "promotions.json") or Promotions()

    def add(self, source: Path, lineage: Lineage) -> Lineage:
        """Store the files of `source` as a new version. Adding them again for one night returns that same version."""
        files = file_digests(source)
        with self._locked():
            known = self.versions()
            for each in known:
                if (each.files, each.night, each.kind) == (files, lineage.night, lineage.kind):
                    return each
            added = updated(lineage, id=f"v{int(known[-1].id[1:]) + 1 if known else 0}", files=files)
            self._publish(source, added)
        return added

    def verified_folder(self, policy: str, only: str | None = None) -> Path:
        """Return a version's folder, after checking all its files, or `only` one, against their digests."""
        if self.is_pruned(policy):
            raise DamagedPolicyError(f"The files of {policy} have been pruned. Choose one that is still kept.")
        for name, digest in self.lineage(policy).files.items():
            if only in (None, name) and _digest(path := self.folder(policy) / name) != digest:
                raise DamagedPolicyError(
                    f"{path} is damaged. Restore it from a backup, or serve another version with "
                    "`ctxagent policy promote`."
                )
        return self.folder(policy)

    def served(self) -> Promotion | None:
        """Return the current promotion, after rolling back past any version whose files are damaged."""
        while current := self.promotions().current:
            try:
                self.verified_folder(current.policy)
                return current
            except DamagedPolicyError as error:
                if len(current.line) == 1:
                    raise
                log.debug("Rolling back %s: %s", current.policy, error)
                with contextlib.suppress(OvertakenError):
                    self._switch(current, current.line[:-1], "damage")
        return None

    def promote(self, policy: str, cause: Literal["night", "promote"], over: Promotion | None) -> Promotion:
        """Serve `policy` from now on. Raise OvertakenError unless `over` is still the current promotion."""
        lineage = self.lineage(policy)
        self.verified_folder(policy)
        line = over.line if over else []
        if line and self.lineage(line[-1]).base != lineage.base:
            if self.lineage(line[-1]).kind != "start":
                raise InputError(
                    f"{policy} is an adapter on {lineage.base}, and the served {line[-1]} is on another model. "
                    "Roll back to the start first, or keep each model in its own CTXAGENT_HOME."
                )
            line = []
        if not line and lineage.root:
            line = [lineage.root]
        return self._switch(over, [*line, policy], cause)

    def roll_back(self) -> Promotion | None:
        """Go back one version. From the base version that is to no policy at all, as before the first promotion."""
        if not (current := self.promotions().current):
            raise InputError("There is no promotion to roll back. `ctxagent policy list` shows what is served.")
        if len(current.line) == 1:
            with self._locked():
                self._update(is_off=True)
            return None
        self.verified_folder(current.line[-2])
        return self._switch(current, current.line[:-1], "rollback")

    def remember_server(self, url: str | None) -> None:
        with self._locked():
            if self.promotions().server != url:
                self._update(server=url)

    def prune(self, newest: int, also_keep: set[str], retire_after: float) -> list[str]:
        """Delete the files of all but the `newest` versions, and name those that lost them. Lineages stay.

        Base versions keep their files, as do the served policy, its predecessor, and any that a server may still hold.
        """
        with self._locked():
            promotions = self.promotions()
            kept = also_keep | {each.policy for each in promotions.in_service(datetime.now(UTC), retire_after)}
            if promotions.current:
                kept |= set(promotions.current.line[-2:])
            old = [each for each in self.versions()[:-newest] if each.kind != "start" and each.id not in kept]
            pruned = [each.id for each in old if not self.is_pruned(each.id)]
            for each in old:  # Marked ones too, since a kill can come between the mark and the deletion.
                (self.folder(each.id) / "pruned").touch()
                for name in each.files:
                    (self.folder(each.id) / name).unlink(missing_ok=True)
                remove_tree(self.root / "spare" / each.id)  # The first release kept a second copy there.
        return pruned

    def _switch(self, over: Promotion | None, line: list[str], cause: PromotionCause) -> Promotion:
        """Append a promotion. It is dated at least a second after the last, since its time names it on the server."""
        with self._locked():
            promotions = self.promotions()
            if promotions.current != over:
                raise OvertakenError("The served policy was changed meanwhile. See `ctxagent policy list`.")
            later = [each.at + timedelta(seconds=1) for each in promotions.history[-1:]]
            at = max([datetime.now(UTC).replace(microsecond=0), *later])
            actions = with_trained_form(ModelConfig(), self.folder(line[-1])).actions
            new = Promotion(line=line, at=at, cause=cause, actions=actions)
            self._update(history=[*promotions.history, new], is_off=False)
        return new

    def _update(self, **fields: object) -> None:
        write_record(self.root / "promotions.json", updated(self.promotions(), **fields), spare=True)

    def _publish(self, source: Path, lineage: Lineage) -> None:
        """Fill a folder and then rename it, so that a version is there whole or not at all."""
        partial = self.root / ".adding"
        remove_tree(partial)
        try:
            write_record(partial / LINEAGE_NAME, lineage, spare=True)
            for name in lineage.files:
                shutil.copyfile(source / name, partial / name)
                (partial / name).chmod(0o444)
                flush(partial / name)
            flush(partial)
            partial.rename(self.folder(lineage.id))
            flush(self.root)
        finally:
            remove_tree(partial)

    def _locked(self) -> contextlib.AbstractContextManager[int]:
        return locked(state_dir("policies"))


def file_digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in a folder, by its name."""
    return {path.name: _digest(path) for path in sorted(folder.glob("*")) if path.is_file()}


def _digest(path: Path) -> str:
    try:
        return digest_of_file(path)
    except OSError:  # A file that cannot be read matches no digest.
        return ""
