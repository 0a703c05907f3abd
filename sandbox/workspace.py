"""A sandbox that knows how it differs from its snapshot."""

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from ctxagent.sandbox.contract import Box, Environment, Stat
from ctxagent.sandbox.environments.services import ServiceError, Services, command_line
from ctxagent.sandbox.files import (
    CHUNK_BYTES,
    DIRECTORY,
    FOLDER,
    MAX_PROJECT_FILE_BYTES,
    SYMLINK,
    Change,
    File,
    Files,
    absolute,
    git_mode,
    pack,
    parents,
    relative,
    stem,
    unpack,
)
from ctxagent.sandbox.git_folder import may_use_git
from ctxagent.sandbox.head import Head, OldCommit
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.sandbox.shell import for_each

MAX_COMMAND_BYTES = 100_000  # The kernel allows one argument 128 KiB.
MAX_NEW_FILE_BYTES = 1 << 20
MAX_NEW_BYTES_AT_ONCE = 8 << 20
MAX_NEW_FILES_AT_ONCE = 1000
TIMED_OUT = 124

_MAY_LACK_GIT = re.compile(r"(?i)git|scm|version")

PathTest = Callable[[str], bool]


def _never(path: str) -> bool:
    return False


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    output: str
    limit: str | None = None
    """"time", "memory" or "processes", if the command was killed for it."""


@dataclass(frozen=True)
class Opened:
    """`path` is absolute, with links resolved. A folder's `data` lists it."""

    path: str
    kind: Literal["file", "executable", "folder", "missing", "large"]
    data: bytes


class Workspace:
    def __init__(self, environment: Environment, box: Box) -> None:
        self.environment = environment
        self.snapshot = environment.snapshot
        self._box = box
        self._files: dict[str, File | None] = {}
        self._pending: dict[str, Stat | None] = {}
        self._has_git = False
        self._head: Head | None = None
        self._has_run_git = False
        self._services: Services | None = None
        self._services_files: set[str] = set()
        self._services_failures: list[str] = []
        self._companion = contextlib.AsyncExitStack()

    @classmethod
    async def start(cls, environment: Environment, files: Files | None = None) -> Self:
        """Start a sandbox that has `files` in place of the snapshot's, and wait until its services are ready."""
        workspace = cls(environment, await environment.start())
        try:
            await workspace.write(files or {})
            if environment.recipe.config.services:
                await workspace._start_services(files or {})
        except BaseException:
            await workspace.close()
            raise
        return workspace

    @property
    def old_commit(self) -> OldCommit | None:
        """The earlier commit that is checked out, as of the last call of `changes`."""
        return self._head.old_commit if self._head else None

    async def fork(self) -> Self:
        """A new workspace with this one's changes. Ignored build output and unread files do not come along."""
        self._pending |= await self._touched()
        pending = await self._fetch(self._pending, _never, _never)
        return await self.start(self.environment, self._files | pending)

    async def run(self, command: str, *, timeout: float, max_output: int = 16_000, raw: bool = False) -> CommandResult:
        """Run `command` in a new bash at /testbed, without standard input. It holds no NUL and fits MAX_COMMAND_BYTES.

        Standard output and error come merged. Past `max_output` bytes the middle is lost, and the text says how much.
        The text reads as it would on a terminal. If it is `raw`, it keeps its escapes and carriage returns.
        When the command ends or reaches a limit, every process that it started is killed.
        Raises SandboxError only if the sandbox itself broke.
        """
        if may_use_git(command):
            await self._add_git()
        self._has_run_git = self._has_run_git or "git" in command
        return await self._run(command, timeout, BoundedOutput(max_output, raw=raw))

    async def probe(self, command: str, *, timeout: float, max_output: int) -> CommandResult:
        """Run a command without waiting for a long history, and again with it if it may have failed for lack of git."""
        if not self._has_git and not self.snapshot.git.start().done():
            result = await self._run(command, timeout, BoundedOutput(max_output))
            if result.exit_code == 0 or result.limit or not _MAY_LACK_GIT.search(result.output):
                return result
        return await self.run(command, timeout=timeout, max_output=max_output)

    async def changes(self, also: PathTest = _never, in_patch: PathTest = _never) -> list[Change]:
        """What commands wrote since the last call. A file written again with the same content is listed too.

        Ignored files are left out, except those for which `also` holds and those that a project's file was moved to.
        New files past the limits are `unread`. Files that are `in_patch` have the limit of the project's own.
        While an `old_commit` is checked out, only scratch files are listed. The rest waits until HEAD is back, when all
        that still differs is listed at once.
        """
        touched, self._pending = self._pending | await self._touched(), {}
        if self._head:
            self._pending = await self._put_off(self._head, touched, in_patch)
            touched = {path: status for path, status in touched.items() if path not in self._pending}
        fetched = await self._fetch(touched, also, in_patch)
        changes = [Change(path, self.file(path), file) for path, file in sorted(fetched.items())]
        self._remember(fetched)
        return changes

    async def undo(self, changes: Iterable[Change]) -> None:
        earlier = {change.path: change.before for change in changes}
        await self.write(earlier)
        self._remember(earlier)  # What was unread cannot be written back, and is unread again.
        if self._head:
            await self._head.undo(earlier)

    async def write(self, files: Files) -> None:
        """Put files in place, or remove them. `changes` does not report this."""
        files = {path: file for path, file in files.items() if not (file and file.unread)}
        if not files:
            return
        present = {path: file for path, file in files.items() if file}
        folders = sorted({folder for path in files for folder in parents(absolute(path))})
        emptied = {path for path, file in files.items() if not file and self._files.get(path) == FOLDER}
        replaced = {path for path, file in files.items() if file != FOLDER} - emptied
        script = [
            # Starting a program costs more than these tests, and mostly there is nothing for it to do.
            _if_any(folders, "-d $p && ! ( -r $p && -w $p && -x $p )", "chmod u+rwx 2>/dev/null"),
            _if_any(sorted(map(absolute, replaced)), "-e $p || -L $p", "rm -rf 2>/dev/null"),
            for_each(sorted(map(absolute, emptied), reverse=True), "rmdir 2>/dev/null"),
        ]
        for batch in _batches(present):
            script.append("tar -xPp --no-same-owner --warning=no-timestamp -f -" if batch else ":")
            await self._box.shell.housekeep("\n".join(script), pack(batch) if batch else b"")
            script = []
        for path, file in present.items():
            for chunk in file.chunks() if file.size > CHUNK_BYTES else ():
                await self._box.shell.housekeep(f"cat >> {shlex.quote(absolute(path))}", chunk)
        self._remember(files)
        touched = self._pending | await self._touched()
        self._pending = {path: status for path, status in touched.items() if path not in files}

    async def open(self, path: str, max_bytes: int) -> Opened:
        """Read any path as a command would see it."""
        if ".git" in path.split("/"):
            await self._add_git()
        script = f"""
            p=$(realpath -m -- {shlex.quote(absolute(path))} 2>/dev/null); printf '%s\\0' "$p"
            if [ -d "$p" ]; then printf 'folder\\0'; ls -Ap -- "$p" | head -c {max_bytes}
            elif [ ! -f "$p" ] || [ ! -r "$p" ]; then printf 'missing\\0'
            elif [ "$(stat -c %s -- "$p")" -gt {max_bytes} ]; then printf 'large\\0'
            else [ -x "$p" ] && printf 'executable\\0' || printf 'file\\0'; head -c {max_bytes} -- "$p"; fi; :"""
        resolved, kind, data = (await self._box.shell.housekeep(script)).split(b"\0", 2)
        return Opened(resolved.decode(errors="surrogateescape"), kind.decode(), data)  # type: ignore[arg-type]

    def file(self, path: str) -> File | None:
        return self._files[path] if path in self._files else self.snapshot.read(path)

    def ignores(self, path: str, *, folder: bool = False) -> bool:
        if path in self.snapshot or path in self.snapshot.folders or path.startswith("/"):
            return False
        return self._box.preinstalled(path) or self.snapshot.ignore_rules.ignores(path, folder=folder)

    async def close(self) -> None:
        try:
            await self._companion.aclose()
        finally:
            await self._box.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, command: str, timeout: float, output: BoundedOutput) -> CommandResult:
        script = command_line(command, self.environment.recipe.config.variables)
        async with self._box.limited() as overrun:
            code = await self._box.shell.stream(script, output.add, timeout=timeout)
        if self._services and code != 0:
            failures, self._services_failures = [*self._services_failures, *await self._services.failures()], []
            output.add("".join(f"\n[{failure}]\n" for failure in failures).encode())
        if code is None:
            return CommandResult(TIMED_OUT, output.text(), overrun.limit or "time")
        return CommandResult(code, output.text(), overrun.limit)

    async def _add_git(self) -> None:
        """Give the sandbox its `.git`. That happens at the same command in a replay, however long the building took."""
        if not self._has_git:
            await self._box.add_git()
            self._has_git = True
            if self.snapshot.git.history:
                self._head = Head(self._box.shell, (await self.snapshot.git.built()).head)

    async def _put_off(self, head: Head, touched: dict[str, Stat | None], in_patch: PathTest) -> dict[str, Stat | None]:
        """Choose the touched paths that belong to an old commit which is checked out."""
        in_tree = {path: status for path, status in touched.items() if not path.startswith("/")}
        if in_tree or self._has_run_git or head.old_commit:
            await head.update(files_changed=bool(in_tree))
        self._has_run_git = False
        if not head.old_commit:
            return {}
        others = {
            path
            for path, status in in_tree.items()
            if path not in self.snapshot and not in_patch(path) and not (status and stat.S_ISDIR(status.st_mode))
        }
        scratch = others - await head.tracked() if others else set()
        return {path: status for path, status in in_tree.items() if path not in scratch}

    async def _start_services(self, files: Files) -> None:
        """With changed `files`, a service may fail through the model's fault. A failing command then reports that."""
        companion = await self._companion.enter_async_context(
            Workspace(self.environment, await self._box.start_companion())
        )
        await companion.write({path: file for path, file in files.items() if not path.startswith("/")})
        await companion._add_git()
        await self._companion.enter_async_context(companion._box.limited())
        self._services = Services(companion._box.shell, self.environment.recipe.config)
        try:
            await self._services.start()
        except ServiceError as error:
            if not files:
                raise ServiceError(f"{error}\nCorrect it, or run without: --set 'environment.services=[]'.") from None
            self._services_failures.append(str(error))
        self._services_files = set(map(_entry_in_tmp, await self._touched())) - set(map(_entry_in_tmp, files)) - {""}

    async def _touched(self) -> dict[str, Stat | None]:
        """What the services made in /tmp as they started is theirs, and is neither reported nor forked."""
        touched = await self._box.touched()
        if not self._services_files:
            return touched
        return {path: status for path, status in touched.items() if _entry_in_tmp(path) not in self._services_files}

    def _remember(self, files: Files) -> None:
        for path, file in files.items():
            if file is None and path not in self.snapshot:
                self._files.pop(path, None)
            else:
                self._files[path] = file

    async def _fetch(
        self, touched: dict[str, Stat | None], also: PathTest, in_patch: PathTest
    ) -> dict[str, File | None]:
        found: dict[str, File | None] = {}
        wanted: dict[str, Stat] = {}
        ignored: dict[str, File] = {}
        for path, status in touched.items():
            known = path in self.snapshot or path in self._files
            mode = git_mode(status.st_mode) if status else None
            if status is None or mode is None:
                if known:
                    found[path] = None
            elif mode == DIRECTORY:
                is_new = path not in self.snapshot.folders and not self.ignores(path, folder=True)
                if self.file(path) != FOLDER and (known or is_new):
                    found[path] = FOLDER
            elif known or not self.ignores(path) or also(path):
                found[path] = File(b"", mode, unread=True, size=status.size)
                wanted[path] = status
            else:
                ignored[path] = File(b"", mode, unread=True, size=status.size)
        moved = await self._recognise_moves(found, ignored, in_patch)
        # An ignored file that is named like a deleted one may be that file: changed, or with no digest to know it by.
        deleted = [path for path, file in found.items() if file is None and in_patch(path)] if ignored else []
        names = set(map(stem, deleted))
        for path, file in ignored.items():
            if stem(path) in names:
                found[path], wanted[path] = file, Stat(file.mode, file.size)
        wanted = {path: status for path, status in wanted.items() if path not in moved}
        return found | moved | await self._read(self._within_budget(wanted, in_patch))

    async def _recognise_moves(
        self, found: dict[str, File | None], ignored: dict[str, File], in_patch: PathTest
    ) -> dict[str, File]:
        """Find the files that hold what a file of the project or the patch held, and so need not be fetched.

        They are told by their digest, so no limit applies. An earlier copy counts once its original goes.
        """
        left = {path: self.file(path) for path in found if path in self.snapshot or in_patch(path)}
        deleted = {path: file for path, file in left.items() if file and found[path] in (None, FOLDER)}
        missing = [path for path, file in self._files.items() if path in self.snapshot and file in (None, FOLDER)]
        holders: dict[int, dict[str, File]] = {}
        for path, file in ({path: self.snapshot.read(path) for path in missing} | left).items() if found else ():
            if file and file.size and file.mode != SYMLINK:
                holders.setdefault(file.size, {})[path] = file

        def may_be_moved(path: str, file: File) -> bool:
            same_size = holders.get(file.size, {})
            # A small file that was only edited is quicker to read than to tell apart from itself.
            is_worth_it = len(same_size) > 1 or path not in same_size or file.size > MAX_NEW_FILE_BYTES
            return file.unread and file.mode != SYMLINK and bool(same_size) and is_worth_it

        places = {**self._files, **ignored, **found} if deleted else found
        candidates = {path: file for path, file in places.items() if file and may_be_moved(path, file)}
        sizes = {file.size for file in candidates.values()}
        contents = {file.sha256: file for size in sizes for file in holders[size].values()}
        lost = {file.sha256 for file in deleted.values() if file.size in sizes}
        return {
            path: contents[digest].with_mode(candidates[path].mode)
            for path, digest in (await self._digests(list(candidates))).items()
            if digest in (contents if path in found else lost)
        }

    async def _digests(self, paths: list[str]) -> dict[str, str]:
        if not paths:
            return {}
        listing = await self._box.shell.housekeep(f"{for_each(map(absolute, paths), 'sha256sum -z')} 2>/dev/null; :")
        rows = (os.fsdecode(row).partition("  ") for row in listing.split(b"\0")[:-1])
        return {relative(name): digest for digest, _, name in rows}

    def _within_budget(self, wanted: dict[str, Stat], in_patch: PathTest) -> dict[str, Stat]:
        """All project files, then other files from the top down, so that a script beats a tree of test output."""
        project = {path for path in wanted if path in self.snapshot or in_patch(path)}
        chosen = {path: wanted[path] for path in project if wanted[path].size <= MAX_PROJECT_FILE_BYTES}
        others = [path for path in wanted if path not in project and wanted[path].size <= MAX_NEW_FILE_BYTES]
        others.sort(key=lambda path: (path not in self._files, path.count("/"), wanted[path].size))
        room = MAX_NEW_BYTES_AT_ONCE
        for path in others[:MAX_NEW_FILES_AT_ONCE]:
            if wanted[path].size <= room:
                chosen[path] = wanted[path]
                room -= wanted[path].size
        return chosen

    async def _read(self, wanted: dict[str, Stat]) -> dict[str, File]:
        if not wanted:
            return {}
        locked = [absolute(p) for p, s in wanted.items() if p in self.snapshot and not s.st_mode & stat.S_IRUSR]
        names = " ".join(shlex.quote(absolute(path)) for path in wanted)
        archive = "tar -cP --null --no-recursion --hard-dereference --ignore-failed-read -b 1 -f - -T - 2>/dev/null"
        script = f"{for_each(locked, 'chmod u+r 2>/dev/null')}\nprintf '%s\\0' {names} | {archive}"
        files = unpack(await self._box.shell.housekeep(script))
        return {path: file for path, file in files.items() if path in wanted}


def _entry_in_tmp(path: str) -> str:
    return path.split("/")[2] if path.startswith("/tmp/") else ""


def _batches(files: dict[str, File]) -> Iterator[dict[str, File]]:
    """Groups that are small enough to send at once, and at least one. A larger file is sent empty at first."""
    batch: dict[str, File] = {}
    room = CHUNK_BYTES
    for path, file in files.items():
        batch[path] = file if file.size <= CHUNK_BYTES else File(b"", file.mode)
        room -= batch[path].size
        if room < 0:
            yield batch
            batch, room = {}, CHUNK_BYTES
    yield batch


def _if_any(paths: list[str], test: str, command: str) -> str:
    """A script line that gives all `paths` to `command`, if bash's `test` holds for any one of them, `$p`."""
    return f"for p in {shlex.join(paths)}; do if [[ {test} ]]; then {for_each(paths, command)}; break; fi; done"
