"""The swebench package's own script, parsers and grader."""

import shlex
from pathlib import Path
from typing import Any

from ctxagent.common.extras import optional
from ctxagent.store.task import JUNIT, Task


def harness() -> Any:
    """Import swebench's harness. The first call is slow."""
    return optional("swebench.harness", "swebench")


def parser_names() -> set[str]:
    return {JUNIT, *harness().log_parsers.PARSER_REGISTRY}


def eval_script(task: Task, before_tests: str = ":") -> str:
    """Build the test script, with the line `before_tests` run once the task's tests are in place."""
    lines = _spec(task).eval_script.split("\n")
    start = next((index for index, line in enumerate(lines) if harness().constants.START_TEST_OUTPUT in line), 0)
    return "\n".join([*lines[:start], before_tests, *lines[start:]])


def statuses_in(task: Task, log: Path) -> dict[str, str]:
    return dict(harness().grading.get_logs_eval(_spec(task), str(log))[0])


def report_of_log(task: Task, log: Path) -> dict[str, Any]:
    prediction = {"instance_id": task.instance_id, "model_patch": "given"}
    return dict(harness().grading.get_eval_report(_spec(task), prediction, str(log), True)[task.instance_id])


def report_of_statuses(task: Task, statuses: dict[str, str]) -> dict[str, Any]:
    grading = harness().grading
    tests = grading.get_eval_tests_report(statuses, task.model_dump(include={"FAIL_TO_PASS", "PASS_TO_PASS"}))
    resolved = grading.get_resolution_status(tests) == harness().constants.ResolvedStatus.FULL.value
    applied = {"patch_is_None": False, "patch_exists": True, "patch_successfully_applied": True}
    return applied | {"resolved": resolved, "tests_status": tests}


def _spec(task: Task) -> Any:
    constants = harness().constants
    command = f"bash -c {shlex.quote(task.test_cmd or '')}"
    own = f"cd /testbed\n: '{constants.START_TEST_OUTPUT}'\n{command}\n: '{constants.END_TEST_OUTPUT}'"
    return harness().utils.make_test_spec(task.model_dump() | {"eval_script": task.eval_script or own})
