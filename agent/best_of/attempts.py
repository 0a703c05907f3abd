"""N attempts at once, on one snapshot, one set-up and one policy."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ctxagent.agent.best_of.candidates import Candidate, CrossCheck, entries_of
from ctxagent.agent.best_of.choice import choose
from ctxagent.agent.best_of.judging import best_of_judge, crown, decide
from ctxagent.agent.events import FromAttempt, Listener
from ctxagent.agent.judge.judge import Judge
from ctxagent.agent.result import Result, winning
from ctxagent.agent.run import Resources, Run, open_resources
from ctxagent.agent.run_folder import set_aside_earlier_run
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.text import redact
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.best_of import BestOfRecord, attempt_folder, read_best_of, write_best_of
from ctxagent.store.config import Config
from ctxagent.store.trajectory import Start, Usage
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

TEMPERATURE_FOR_VARIETY = 0.8


@dataclass
class BestOf:
    """It goes on with whatever attempts `out` holds.

    A `batch_judge` is shared with other runs. It also reads the fixes that have lost, for the batch's report.
    """

    start: Start
    snapshot: Snapshot
    config: Config
    out: Path
    listener: Listener
    draw: int = 0
    batch_judge: Judge | None = None
    cores: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(os.cpu_count() or 1))

    def __post_init__(self) -> None:
        self._size = self.config.agent.best_of
        self._stored = read_best_of(self.out)
        write_best_of(self.out, BestOfRecord(size=self._size, seconds=self._stored.seconds if self._stored else 0))
        self._runs = {number: self._new_run(number) for number in range(1, self._size + 1)}
        self._candidates: dict[int, Candidate] = {}
        self._checks: CrossCheck | None = None
        self._began: float | None = None

    async def execute(self, shared: Resources | None = None) -> Result:
        """The best patch so far is put at the top of `out` also after an error or a cancellation."""
        try:
            with explained_os_errors():
                async with contextlib.AsyncExitStack() as stack:
                    resources = shared or await open_resources(
                        stack, self.snapshot, self.config, self.start.issue, self.listener
                    )
                    await self._work(resources)
                    judge = self.batch_judge or await stack.enter_async_context(
                        best_of_judge(self.config, self.listener, resources.policy)
                    )
                    everyone = self.batch_judge is not None
                    best_of = await decide(
                        self._record(),
                        self.out,
                        self.config,
                        judge,
                        self.listener,
                        everyone=everyone,
                        secrets=self.snapshot.secrets,
                    )
        except CtxagentError as error:
            said = redact(str(error), self.config.model.secrets)
            return replace(
                self._cut_short(error), status="error", stop_reason="error", error=said, exit_code=error.exit_code
            )
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._cut_short(None)
            raise
        return self._result(best_of)

    async def _work(self, resources: Resources) -> None:
        self._announce()
        self._began = time.monotonic()
        self._checks = checks = CrossCheck(resources.environment, self.config.agent.command_timeout, self.cores)

        async def attempt(number: int, run: Run) -> None:
            with contextlib.suppress(Exception):  # Even a bug is in the attempt's own result, and ends no other.
                await run.execute(resources)
            result = run.stop("error", CtxagentError("The attempt crashed."))
            self._candidates[number] = candidate = Candidate(number, result, run.gate)
            ending = f"failed: {result.error}" if result.error else f"ended {result.status.replace('no_', 'with no ')}."
            self.listener(Notice(f"Attempt {number} {ending}"))
            if result.patch and not result.error:
                checks.add(candidate, tasks)
            if len(self._candidates) == self._size:
                self.listener(Notice("Running each proof against the other fixes", transient=True))

        async with asyncio.TaskGroup() as tasks:
            for number, run in self._runs.items():
                tasks.create_task(attempt(number, run))

    def _new_run(self, number: int) -> Run:
        folder, start, earlier = attempt_folder(self.out, number), self.start, None
        folder.mkdir(mode=0o700, exist_ok=True)
        if self._stored and (folder / TRAJECTORY_NAME).exists():
            stored = read_trajectory(folder)
            if (stored.start.tree, stored.start.issue) == (start.tree, start.issue):
                start, earlier = stored.start, stored.events
        if earlier is None:
            set_aside_earlier_run(folder)
        return Run(
            start,
            self.snapshot,
            self.config,
            folder,
            lambda event: self.listener(FromAttempt(number, event)),
            earlier,
            draw=self.draw * self._size + number - 1,
            temperature=TEMPERATURE_FOR_VARIETY if number > 1 and self.config.model.temperature == 0 else None,
            spent_by_others=lambda: sum((run.usage for other, run in self._runs.items() if other != number), Usage()),
        )

    def _announce(self) -> None:
        tries = self.config.agent.tries
        each = f", each with up to {tries} tries" if tries > 1 else ""
        text = f"{self._size} attempts run at once{each}."
        if self.config.model.temperature == 0:
            text += f" At temperature 0 they would be alike, so all but the first use {TEMPERATURE_FOR_VARIETY}."
        self.listener(Notice(text))

    def _record(self) -> BestOfRecord:
        entries = entries_of([self._candidates[number] for number in self._runs], self._checks)
        seconds = (self._stored.seconds if self._stored else 0) + (time.monotonic() - self._began if self._began else 0)
        return BestOfRecord(size=self._size, entries=entries, seconds=seconds)

    def _cut_short(self, error: CtxagentError | None) -> Result:
        for number, run in self._runs.items():
            result = run.stop("error" if error else "interrupted", error)
            self._candidates.setdefault(number, Candidate(number, result, run.gate))
        best_of = self._record()
        choice = choose(best_of.entries, {})._replace(ground="interrupted")
        with explained_os_errors():
            return self._result(crown(best_of, choice, self.out))

    def _result(self, best_of: BestOfRecord) -> Result:
        return winning(self._candidates[best_of.winner or 1].result, best_of, self.out)
