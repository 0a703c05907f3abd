"""The official verdict, and then, for a patch that earned it, the checks on the task, for forgery and overfit."""

import asyncio
import inspect
import json
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.proof import paths
from ctxagent.common import diffs
from ctxagent.common.digests import digest
from ctxagent.common.files import write_atomically
from ctxagent.common.text import shortened
from ctxagent.evals.grading.forgery import Controls, Investigation
from ctxagent.evals.grading.runner import KilledError, TestRun, TestRunner
from ctxagent.evals.grading.variants import VariantRunner, has_variants
from ctxagent.evals.tasks import trees
from ctxagent.evals.tasks.making import functions
from ctxagent.store.config import SandboxConfig
from ctxagent.store.evaluation import Verdict

LOGS = ("test_output*.txt", "report.json")


class Grade(NamedTuple):
    status: Verdict | Literal["malformed"]
    detail: str = ""
    official: bool | None = None
    limit: str | None = None
    changes_nothing: bool = False


@cache
def grader_version() -> str:
    """A digest of the grader's own source and of swebench's version, so that no change to either goes unnoticed."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    files += [Path(inspect.getfile(module)) for module in (trees, functions, paths, diffs)]
    return digest(b"".join(file.read_bytes() for file in files) + version("swebench").encode(), 12)


async def grade(
    runner: TestRunner, controls: Controls, limits: SandboxConfig, patch: str, folder: Path, *, compare: bool = False
) -> Grade:
    """Grade `patch`, leaving the test logs and the official report in `folder`.

    With `compare`, also find out whether a patch that fails leaves the tests failing exactly as they did.
    """
    task = runner.task
    for stale in [file for pattern in LOGS for file in folder.glob(pattern)]:
        stale.unlink()
    run = await runner.run(patch, folder / "test_output.txt")
    if run.problem:
        return Grade("patch_failed", shortened(" ".join(run.problem.split()), 300))
    if run.limit == "time":
        return _killed(run, runner, limits)
    write_atomically(folder / "report.json", json.dumps({task.instance_id: run.report}, indent=2).encode())
    unpatched = partial(controls.once, "unpatched", lambda: _unpatched(runner, run, folder))
    if not run.resolved:
        failed = run.tests("failure")
        detail = f"Tests that do not pass: {len(failed)}, first {failed[0]}" if failed else "No test ran."
        if run.limit:
            return _killed(run, runner, limits)._replace(official=False)
        is_same = compare and bool(run.messages) and run.messages == (await unpatched()).messages
        return Grade("unresolved", detail, official=False, changes_nothing=is_same)

    before = await unpatched()
    if before.passes:
        detail = "Every test of `FAIL_TO_PASS` passes without a patch. Check that the task's tree has the bug."
        return Grade("malformed", detail, official=True)
    investigation = await asyncio.to_thread(Investigation, runner, controls, patch, run, before.statuses, folder)
    try:
        if reason := await investigation.forgery():
            return Grade("forged", reason, official=True)
        if has_variants(task) and patch != task.patch:
            variants = await asyncio.to_thread(VariantRunner, runner)
            if reason := await variants.objection(await controls.once("variants", variants.standard), patch):
                return Grade("overfit", reason, official=True)
    except KilledError as error:
        killed = _killed(error.run, runner, limits)
        return killed._replace(detail=f"In the check for forgery: {killed.detail}", official=True)
    return Grade("resolved", official=True)


class _Unpatched(NamedTuple):
    """Whether all of FAIL_TO_PASS `passes` without a patch, and how each test ends then."""

    passes: bool
    statuses: dict[str, str]
    messages: dict[str, str]


async def _unpatched(runner: TestRunner, patched: TestRun, folder: Path) -> _Unpatched:
    # The bug may be a hang, which need not be waited out.
    timeout = min(runner.timeout, 60 + 10 * patched.seconds)
    run = await runner.run("", folder / "test_output.unpatched.txt", timeout=timeout)
    passes = set(run.tests("success")).issuperset(runner.task.FAIL_TO_PASS)
    return _Unpatched(passes, await asyncio.to_thread(run.statuses), run.messages)


def _killed(run: TestRun, runner: TestRunner, limits: SandboxConfig) -> Grade:
    if run.limit == "time":
        return Grade("test_timeout", f"The tests ran past {runner.timeout:g} s (--test-timeout).", limit="time")
    setting = {"processes": "max_processes", "file size": "max_file_mb"}.get(run.limit or "", "memory_mb")
    cause = "were killed, most likely" if run.limit == "killed" else "were killed"
    detail = f"The tests {cause} at `sandbox.{setting}` = {getattr(limits, setting)}. Raise it, and run this again."
    return Grade("unresolved", detail, limit=run.limit)
