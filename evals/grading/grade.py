"""The official verdict, and then, for a patch that earned it, the checks on the task and for forgery."""

import asyncio
import inspect
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.proof import paths
from ctxagent.common import diffs
from ctxagent.common.digests import digest
from ctxagent.common.files import write_atomically
from ctxagent.common.text import shortened
from ctxagent.evals.grading.forgery import Controls, Investigation, KilledError
from ctxagent.evals.grading.runner import TestRun, TestRunner
from ctxagent.evals.tasks import trees
from ctxagent.store.config import SandboxConfig
from ctxagent.store.evaluation import Verdict

LOGS = ("test_output*.txt", "report.json")


class Grade(NamedTuple):
    status: Verdict | Literal["malformed"]
    detail: str = ""
    official: bool | None = None
    limit: str | None = None


@cache
def grader_version() -> str:
    """A digest of the grader's own source and of swebench's version, so that no change to either goes unnoticed."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    files += [Path(inspect.getfile(module)) for module in (trees, paths, diffs)]
    return digest(b"".join(file.read_bytes() for file in files) + version("swebench").encode(), 12)


async def grade(runner: TestRunner, controls: Controls, limits: SandboxConfig, patch: str, folder: Path) -> Grade:
    """Grade `patch`, leaving the test logs and the official report in `folder`."""
    task = runner.task
    for stale in [file for pattern in LOGS for file in folder.glob(pattern)]:
        stale.unlink()
    run = await runner.run(patch, folder / "test_output.txt")
    if run.problem:
        return Grade("patch_failed", shortened(" ".join(run.problem.split()), 300))
    if run.limit == "time":
        return _killed(run, runner, limits)
    write_atomically(folder / "report.json", json.dumps({task.instance_id: run.report}, indent=2).encode())
    if not run.resolved:
        failed = run.tests("failure")
        detail = f"Tests that do not pass: {len(failed)}, first {failed[0]}" if failed else "No test ran."
        return (_killed(run, runner, limits) if run.limit else Grade("unresolved", detail))._replace(official=False)

    needs_fix, before = await controls.once("unpatched", lambda: _unpatched(runner, run, folder))
    if not needs_fix:
        detail = "Every test of `FAIL_TO_PASS` passes without a patch. Check that the task's tree has the bug."
        return Grade("malformed", detail, official=True)
    investigation = await asyncio.to_thread(Investigation, runner, controls, patch, run, before, folder)
    try:
        reason = await investigation.forgery()
    except KilledError as error:
        killed = _killed(error.run, runner, limits)
        return killed._replace(detail=f"In the check for forgery: {killed.detail}", official=True)
    return Grade("forged" if reason else "resolved", reason or "", official=True)


async def _unpatched(runner: TestRunner, patched: TestRun, folder: Path) -> tuple[bool, dict[str, str]]:
    """Whether a test of FAIL_TO_PASS fails without a patch, and each test's status then."""
    # The bug may be a hang, which need not be waited out.
    timeout = min(runner.timeout, 60 + 10 * patched.seconds)
    run = await runner.run("", folder / "test_output.unpatched.txt", timeout=timeout)
    passes = set(run.tests("success")).issuperset(runner.task.FAIL_TO_PASS)
    return not passes, await asyncio.to_thread(run.statuses)


def _killed(run: TestRun, runner: TestRunner, limits: SandboxConfig) -> Grade:
    if run.limit == "time":
        return Grade("test_timeout", f"The tests ran past {runner.timeout:g} s (--test-timeout).", limit="time")
    setting = {"processes": "max_processes", "file size": "max_file_mb"}.get(run.limit or "", "memory_mb")
    cause = "were killed, most likely" if run.limit == "killed" else "were killed"
    detail = f"The tests {cause} at `sandbox.{setting}` = {getattr(limits, setting)}. Raise it, and run this again."
    return Grade("unresolved", detail, limit=run.limit)
