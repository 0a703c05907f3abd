"""Running a test command with our hooks in its environment, and collecting what they log.

The command runs as it was written. Whichever runners it reaches, through whichever wrappers, each call writes a log of
its own. `inside/` holds the hooks.
"""

import functools
import json
import re
import secrets
import shlex
import time
from collections.abc import Sequence
from importlib import resources

from ctxagent.agent.proof.runners.cargo import Cargo
from ctxagent.agent.proof.runners.commands import logged_call, with_scripts_expanded, written_call
from ctxagent.agent.proof.runners.ctest import CTest
from ctxagent.agent.proof.runners.go import Go
from ctxagent.agent.proof.runners.javascript import Jest, Node, Vitest
from ctxagent.agent.proof.runners.pytest import Pytest
from ctxagent.agent.proof.runners.results import Report, SuiteRun, excerpt, plain
from ctxagent.agent.proof.runners.runner import Call, Runner, Selection, Tests
from ctxagent.agent.proof.runners.unittest import Django, Unittest
from ctxagent.common.text import encodable
from ctxagent.sandbox.files import EXECUTABLE, FOLDER, File
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import TIMED_OUT, CommandResult, Workspace

RUNNERS: list[type[Runner]] = [Pytest, Unittest, Django, Vitest, Jest, Node, Cargo, Go, CTest]

HOOKS = "/tmp/ctxagent-tests"
MAX_LOG_BYTES = 256 << 20
MAX_OUTPUT_CHARACTERS = 16_000

_PYTHON_PROGRAMS = ("python", "python3", "pytest", "py.test", "coverage", "django-admin", "uv", "poetry", "pdm")
_SETS_PYTHONPATH = re.compile(r"(?<![^\s;&|(])PYTHONPATH=(?=[^\s;])")
_READS_EXIT_CODES = re.compile(r"\|\||\$\?|PIPESTATUS|(^|[\s;(])(!|if|while|until)\s")


class Suite:
    """A project's test command."""

    def __init__(self, command: str, snapshot: Snapshot) -> None:
        self.command = command
        self._runners = {kind.name: kind(snapshot) for kind in RUNNERS}
        self._expanded = with_scripts_expanded(command, snapshot)
        self._named = [runner for runner in self._runners.values() if runner.program.search(self._expanded)]
        self._shims = [runner.name for runner in self._runners.values() if runner.has_shim]
        if not any(runner.program.search(command) for runner in self._named):
            self._shims += _PYTHON_PROGRAMS  # The wrapper may replace PYTHONPATH, which loads the hooks.
        self._origins: dict[str, tuple[Runner, Call]] = {}

    async def run(
        self,
        workspace: Workspace,
        *,
        timeout: float,
        first: Sequence[str] = (),
        files: Sequence[str] | None = None,
        tests: Tests | None = None,
    ) -> SuiteRun:
        """Run the tests, starting with the files in `first`.

        `files` and `tests` narrow the run to those that the command would run anyway. More may run, but never fewer.
        """
        if (files is not None and not files) or (tests is not None and not tests):
            return SuiteRun(0, "", None, 0, self._named[0].name if self._named else None, {}, {}, 0, [], True)
        if tests is not None:
            known = [result.file for result in tests.values() if result.file]
            files = sorted(set(known)) if len(known) == len(tests) else files
        selection = Selection(first, files, tests)
        stages = self._named[0].stages(selection) if len(self._named) == 1 else [selection]
        began = time.monotonic()
        outcomes: list[CommandResult] = []
        reports: list[tuple[Runner, Report]] = []
        begun = 0
        for stage in stages:
            if (left := timeout - (time.monotonic() - began)) <= 0 and outcomes:
                outcomes.append(CommandResult(TIMED_OUT, "", "time"))
                break
            outcome, logged = await self._run_stage(workspace, stage, left)
            outcomes.append(outcome)
            reports += logged
            begun += bool(logged)
            if outcome.limit or not logged:
                break
        return self._combine(outcomes, reports, time.monotonic() - began, has_stages_left=begun < len(stages))

    def command_for(self, tests: Tests) -> str:
        """Write a plain command that runs just these tests, and fails if one fails, cannot load or does not exist.

        It is the whole command if the tests' runner is unknown: neither named in it, nor seen in a run of this suite.
        """
        groups: dict[tuple[str, str], tuple[Runner, Call, dict[str, object]]] = {}
        written = {r.name: written_call(self._expanded, r, self._named) for r in self._named}
        for test in tests:
            runner, call = self._origins.get(test, (self._named[0] if len(self._named) == 1 else None, None))
            call = (written.get(runner.name) or call) if runner else None
            if runner is None or call is None:
                return self.command
            groups.setdefault((runner.name, repr(call)), (runner, call, {}))[2][test] = None
        commands = [runner.command_for(call, {id: tests[id] for id in ids}) for runner, call, ids in groups.values()]
        if len(commands) > 1:
            return " && ".join(f"({command})" for command in commands)
        return commands[0] if commands else self.command

    async def _run_stage(
        self, workspace: Workspace, selection: Selection, timeout: float
    ) -> tuple[CommandResult, list[tuple[Runner, Report]]]:
        tests = None if selection.tests is None else list(selection.tests)
        chosen = {"first": selection.first, "files": selection.files, "tests": tests, "done": selection.done}
        texts = {"selection.json": json.dumps(chosen, default=list)}
        for runner in self._runners.values():
            texts |= runner.instructions(selection)
        files = _hooks() | {f"{HOOKS}/{name}": File(encodable(text).encode()) for name, text in texts.items()}
        files |= {f"{HOOKS}/bin/{name}": files[f"{HOOKS}/shim.sh"] for name in self._shims}
        await workspace.write(files | {f"{HOOKS}/logs": FOLDER})
        # A runner that reports failures exits with 0, so that the rest of `a && b` or of a Makefile still runs.
        keep_going = "" if _READS_EXIT_CODES.search(self._expanded) else "1"
        command = _SETS_PYTHONPATH.sub(rf"\g<0>{HOOKS}:", self.command)
        script = f". {HOOKS}/activate.sh {HOOKS} {keep_going}; exec bash -c {shlex.quote(command)}"
        outcome = await workspace.run(script, timeout=timeout)
        marker = secrets.token_hex(12)
        logs = await workspace.run(f". {HOOKS}/collect.sh {HOOKS} {marker}", timeout=600, max_output=MAX_LOG_BYTES)
        await workspace.write(dict.fromkeys([*files, f"{HOOKS}/logs", HOOKS]))
        reports = []
        for log in logs.output.split(f"\n{marker} ")[1:]:
            name, header, body = [*log.split("\n", 2), "", ""][:3]
            if name in self._runners:
                runner, call = self._runners[name], logged_call(header)
                report = runner.read(body, call.folder)
                self._origins |= dict.fromkeys([*report.results, *report.running], (runner, call))
                reports.append((runner, report))
        return outcome, reports

    def _combine(
        self,
        outcomes: list[CommandResult],
        logged: list[tuple[Runner, Report]],
        seconds: float,
        *,
        has_stages_left: bool,
    ) -> SuiteRun:
        reports = [report for _, report in logged]
        last = outcomes[-1]
        printed = [*(report.output for report in reports), *(outcome.output for outcome in outcomes)]
        output = excerpt("\n".join(filter(None, printed)), MAX_OUTPUT_CHARACTERS)
        codes = [last.exit_code, *(outcome.exit_code for outcome in outcomes), *(r.exit_code for r in reports)]
        exit_code = next(filter(None, codes), 0)
        whole = Report()
        for report in reports:
            whole.unloadable |= report.unloadable
            for test, result in report.results.items():
                whole.add(test, result)
        unfinished = list(dict.fromkeys(test for report in reports for test in report.running))
        is_cut_short = last.limit or unfinished or (has_stages_left and reports)
        is_complete = not is_cut_short and all(report.complete for report in reports)
        got_nowhere = not (whole.results or whole.unloadable or unfinished or any(r.complete for r in reports))
        if exit_code and not last.limit and got_nowhere and (reports or self._named):
            whole.unloadable[""] = excerpt("\n".join(plain(output).splitlines()[-30:])) or f"Exit code {exit_code}."
        counts = [report.collected for report in reports]
        collected = None
        if is_complete and reports:
            collected = len(whole.results)
        elif counts and None not in counts and not has_stages_left:
            collected = sum(filter(None, counts))
        # A runner that is slow to start, as Django's is, may have logged nothing when the time ran out.
        runners = [runner for runner, _ in logged] or (self._named if last.limit == "time" else [])
        runner = "+".join(dict.fromkeys(runner.name for runner in runners)) or None
        is_complete = is_complete and "" not in whole.unloadable
        return SuiteRun(
            exit_code,
            output,
            last.limit,
            seconds,
            runner,
            whole.results,
            whole.unloadable,
            collected,
            unfinished,
            is_complete,
        )


@functools.cache
def _hooks() -> dict[str, File]:
    found = [file for file in resources.files(f"{__package__}.inside").iterdir() if file.is_file()]
    return {f"{HOOKS}/{file.name}": File(file.read_bytes(), EXECUTABLE) for file in found if file.name != "__init__.py"}
