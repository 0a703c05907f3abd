"""What `ctxagent check` does: it examines anyone's change as `solve` examines the model's."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ctxagent.agent.change import ChangeOnBase, read_change
from ctxagent.agent.environment import prepare_environment
from ctxagent.agent.events import Listener
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.proof.prove import Claim
from ctxagent.agent.proof.verdict import Examiner
from ctxagent.agent.result import Result, result_of, status_of
from ctxagent.agent.run import new_start
from ctxagent.agent.run_folder import (
    PATCH_NAME,
    REPORT_NAME,
    check_run_folder,
    claimed,
    new_run_folder,
    output_paths,
    set_aside_earlier_run,
)
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.files import write_atomically
from ctxagent.common.log import debug_log_in
from ctxagent.common.text import encodable
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.files import Change
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import MAX_COMMAND_BYTES
from ctxagent.store.config import Config
from ctxagent.store.config_sources import load_config, with_repo_config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import End, PatchVerdict, Proof, Usage
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, TrajectoryWriter

StrPath = str | os.PathLike[str]
ChangeReader = Callable[[contextlib.ExitStack, Sequence[Path], Sequence[str]], ChangeOnBase]
"""Takes a stack that keeps the change's files, the paths to leave out, and the patterns to let in."""

_NO_TESTS = (
    "The change adds or alters no test that could be run. Add one, name a command with --proof, "
    "or pass --kind change if it is not meant to fix anything."
)


def check(
    repo: StrPath,
    *,
    base: str | None = None,
    patch: StrPath | bytes | None = None,
    proof: str | None = None,
    config: Config | None = None,
    out: StrPath | None = None,
    on_event: Listener | None = None,
) -> Result:
    """Examine a change with no model, and write `patch.diff` and `trajectory.jsonl` into `out`.

    The change is the working tree of `repo` against `base`, or else `patch` (a file, or its bytes) on `base`.
    `base` defaults to the merge base with the default branch, and `proof` to the tests that the change adds or alters.
    With `agent.kind = "change"` in `config`, no proof is asked for.

    Raises CtxagentError if the change cannot be read, or the sandbox fails.
    """
    return asyncio.run(
        check_async(repo, base=base, patch=patch, proof=proof, config=config, out=out, on_event=on_event)
    )


async def check_async(
    repo: StrPath,
    *,
    base: str | None = None,
    patch: StrPath | bytes | None = None,
    proof: str | None = None,
    config: Config | None = None,
    out: StrPath | None = None,
    on_event: Listener | None = None,
) -> Result:
    """`check`, inside a running event loop."""

    def read(stack: contextlib.ExitStack, leave_out: Sequence[Path], let_in: Sequence[str]) -> ChangeOnBase:
        return read_change(stack, repo, base, patch, leave_out, let_in)

    return await check_change(read, config or load_config(), proof, out, on_event or ignore)


async def check_change(
    read: ChangeReader,
    config: Config,
    proof: str | None = None,
    out: StrPath | None = None,
    listener: Listener = ignore,
) -> Result:
    """Examine the change that `read` finds, and record the verdict."""
    began = time.monotonic()
    folder = Path(out).expanduser().resolve() if out else new_run_folder("checks")
    _check_command(proof, config)
    with explained_os_errors(), contextlib.ExitStack() as stack:
        check_run_folder(folder, REPORT_NAME)
        listener(Notice("Reading the change", transient=True))
        leave_out = [*output_paths(folder), folder / REPORT_NAME]
        change = await asyncio.to_thread(read, stack, leave_out, config.sandbox.let_in)
        for note in change.notes:
            listener(Notice(note))
        # The change may be a stranger's, so the set-up and the checks are those of the base.
        config = with_repo_config(config, change.base.root, trusted=change.is_trusted)
        redactor = redactor_for(config, change.secrets)
        stack.enter_context(claimed(folder))
        stack.enter_context(debug_log_in(folder, redactor.for_publishing))
        found, verdict = None, PatchVerdict()
        if change.changes:
            found, verdict = await _examine(change.base, change.changes, proof, config, listener, change.secrets)
        data = await asyncio.to_thread(make_patch, change.changes)
        end = End(
            status=status_of(bool(data), config.agent.kind, found, verdict),
            kind=config.agent.kind,
            stop_reason="submitted",
            steps=0,
            refusals=[],
            proof=found,
            usage=Usage(),
            seconds=time.monotonic() - began,
            patch_sha256=digest(data),
            **dict(verdict),
        )
        if kept := set_aside_earlier_run(folder):
            listener(Notice(f"The earlier run in this folder was moved to {kept}."))
        writer = TrajectoryWriter(folder / TRAJECTORY_NAME, redactor.values)
        writer.append(new_start(change.repo, change.commit, change.base, Issue(change.description, None)))
        write_atomically(folder / PATCH_NAME, data)
        writer.append(end)
        return result_of(end, data, change.repo, folder)


def _check_command(proof: str | None, config: Config) -> None:
    if proof is None:
        return
    if config.agent.kind == "change":
        raise InputError("--kind change asks for no proof. Drop either it or --proof.")
    if not proof.strip() or "\0" in proof or len(os.fsencode(proof)) > MAX_COMMAND_BYTES:
        raise InputError("--proof takes a shell command of up to 100 kB, such as `pytest test_parser.py`.")


async def _examine(
    base: Snapshot, changes: list[Change], command: str | None, config: Config, listener: Listener, secrets: list[str]
) -> tuple[Proof | None, PatchVerdict]:
    def progress(text: str) -> None:
        listener(Notice(text, transient=True))

    async with contextlib.AsyncExitStack() as stack:
        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        environment = await prepare_environment(stack, backend, base, config, listener)
        hide = redactor_for(config, secrets).for_model
        examiner = Examiner(environment, config.checks, lambda text: hide(encodable(text)), progress)
        proof, timeout = None, config.agent.command_timeout
        async with examiner.examine(changes) as examination:
            if config.agent.kind == "fix":
                proof = Proof(source="", command="", proven=False, reason=_NO_TESTS)
                for number, each in enumerate([command] if command else await examination.proof_from_tests(timeout)):
                    tried = await examination.prove(Claim(each, timeout, source="", scratch={}))
                    proof = tried if tried.proven or not number else proof
                    if proof.proven:
                        break
            return proof, await examination.verdict(timeout) or PatchVerdict()
