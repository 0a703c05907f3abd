"""Solving and grading many tasks, in a way that a kill at any moment loses only the steps in flight."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy
from ctxagent.agent.run import storable_settings
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import CtxagentError, InputError, explained_os_errors
from ctxagent.common.files import remove_tree
from ctxagent.common.pool import run_pool
from ctxagent.common.records import updated
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch.cluster import open_cluster
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.predictions import Predictions
from ctxagent.evals.batch.summary import summarise
from ctxagent.evals.grading import official
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.models.trained import with_trained_settings
from ctxagent.store.evaluation import BatchInfo, Outcome

TRIES = 3
FAILURES_BEFORE_STOPPING = 10


class Performer(Protocol):
    """Whatever carries out attempts: a `Worker` on this machine, or a Ray `Cluster`."""

    model: str

    async def perform(self, attempt: Attempt, folder: Path) -> Outcome: ...


@dataclass
class Batch:
    """A run of `eval swebench`.

    `on_start` gets the number of attempts, and `on_outcome` each result, stored ones and bad rows included.
    """

    job: Job
    tasks: TaskSet
    attempts: int
    workers: int
    predictions: Predictions | None
    ray: str | None
    listener: Listener
    on_start: Callable[[int], None]
    on_outcome: Callable[[Outcome], None]
    policy: Policy | None = None

    def __post_init__(self) -> None:
        self._folder = BatchFolder(self.job.out)
        self._outcomes: dict[tuple[str, int], Outcome] = {}
        self._failures_in_a_row = 0

    async def run(self) -> dict[str, Any]:
        """Run what is left and return the summary, which covers the whole folder and is written even if cut short."""
        self._check_options()
        if self.job.harness == "ctxagent" and not self.policy:
            self.job = replace(self.job, config=with_trained_settings(self.job.config))
        with explained_os_errors():
            self.tasks = replace(self.tasks, parsers=await asyncio.to_thread(official.parser_names))
            ids, problems = await asyncio.to_thread(self._select)
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(claimed(self.job.out))
                performer = await self._open(stack)
                model = self.predictions.model if self.predictions else performer.model
                self._folder.begin(BatchInfo(model=model, harness=self.job.harness, settings=self._settings()))
                self._outcomes = {(o.instance_id, o.attempt): o for o in self._folder.outcomes()}
                for problem in problems:
                    self.on_outcome(problem)
                self.on_start(len(ids) * self.attempts)
                try:
                    await run_pool(
                        self._attempts(), lambda attempt: self._run_attempt(attempt, performer), self.workers
                    )
                finally:
                    summary = self._write_results(ids, problems, model)
        return summary

    def _write_results(self, ids: list[str], problems: list[Outcome], model: str) -> dict[str, Any]:
        """Write the summary and official files, keeping what earlier commands left in the folder."""
        outcomes = [outcome for _, outcome in sorted(self._outcomes.items())]
        incomplete, bad_rows = self._folder.unattempted()
        admits = self.tasks.selection.admits
        problems = problems + [row for row in bad_rows if not admits(row.instance_id) and row not in problems]
        ids = sorted({*ids, *incomplete, *(outcome.instance_id for outcome in outcomes)})
        attempts = max([self.attempts, *(outcome.attempt for outcome in outcomes)])
        for number in range(1, attempts + 1):
            self._folder.write_official_files(ids, outcomes, number, model)
        stale = sorted({o.instance_id for o in outcomes if o.is_graded and o.grading != self.job.grading})
        summary = {"model": model, **summarise(ids, outcomes, problems, attempts), "stale_ids": stale}
        self._folder.write_json("summary.json", summary)
        return summary

    def _check_options(self) -> None:
        config, harness = self.job.config, self.job.harness
        if harness in ("gold", "predictions"):
            if self.attempts > 1:
                raise InputError("--attempts is for solving. A file of predictions holds one for each task.")
        elif config.model.name == "manual":
            raise InputError("A batch cannot use --model manual. Name a model, or grade patches with --predictions.")
        elif not config.model.base_url and (self.ray or harness == "mini"):
            raise InputError("--ray and --harness mini need an endpoint. Pass --base-url.")
        elif harness == "mini" and config.agent.best_of > 1:
            raise InputError("--best-of needs the proofs of ctxagent's own harness. For mini-swe-agent use --attempts.")
        elif harness == "mini" and (config.agent.max_cost or config.agent.max_tokens):
            raise InputError("mini-swe-agent cannot keep --max-cost or --max-tokens. Use --max-steps or --max-time.")
        elif harness == "mini" and self.attempts > 1 and config.model.seed is not None:
            raise InputError("With `model.seed` every attempt would be the same. Drop it, or use one attempt.")

    def _select(self) -> tuple[list[str], list[Outcome]]:
        ids, problems = self.tasks.check()
        if predictions := self.predictions:
            admits = self.tasks.selection.admits
            problems += predictions.problems
            for name in sorted(set(predictions.patches) - set(ids) - {problem.instance_id for problem in problems}):
                if admits(name) and not (self.tasks.selection.limit or self.tasks.selection.split):
                    detail = f"There is a prediction for {name}, and {self.tasks.source} has no such task."
                    problems.append(Outcome(instance_id=name, status="unknown_instance", detail=detail))
        if not ids:
            reason = problems[0].detail if problems else "Check --tasks and the filters."
            raise InputError(f"No task of {self.tasks.source} is left to run. {reason}")
        return ids, problems

    async def _open(self, stack: contextlib.AsyncExitStack) -> Performer:
        if not self.ray:
            return await stack.enter_async_context(open_worker(self.job, self.listener, self.policy))
        model: str = self.job.harness
        if self.job.harness in ("ctxagent", "mini"):
            async with open_policy(self.job.config, self.listener) as policy:
                model = policy.model
        return await stack.enter_async_context(open_cluster(self.ray, self.job, model))

    def _settings(self) -> dict[str, Any]:
        """Collect the settings that can change a result. The server's address and timeouts cannot."""
        stored = storable_settings(self.job.config)
        environment = {"environment": stored.get("environment", {})}
        if self.job.harness in ("gold", "predictions"):
            return environment
        incidental = ("base_url", "name", "retries", "request_timeout", "prices")
        model = {key: value for key, value in stored.get("model", {}).items() if key not in incidental}
        return {"model": model, "agent": stored.get("agent", {}), **environment}

    def _attempts(self) -> Iterator[Attempt]:
        for task in self.tasks:
            prediction = self.predictions.patches.get(task.instance_id) if self.predictions else None
            for number in range(1, self.attempts + 1):
                yield Attempt(task, number, prediction)

    async def _run_attempt(self, attempt: Attempt, performer: Performer) -> None:
        """Perform one attempt, retrying failures of the infrastructure, and save its outcome."""
        if self.predictions and attempt.prediction is None:
            return self.on_outcome(attempt.outcome(status="no_prediction"))
        folder = self._folder.attempt(attempt.task.instance_id, attempt.number)
        key = attempt.task.instance_id, attempt.number
        if (stored := self._outcomes.get(key)) and stored.inputs != attempt.inputs:
            remove_tree(folder)
            del self._outcomes[key]
        for retry in range(TRIES):
            await asyncio.sleep(retry)
            outcome = await performer.perform(attempt, folder)
            if outcome.status != "infrastructure":
                break
            logging.getLogger(__name__).debug("Try %d of %s failed: %s", retry + 1, key, outcome.detail)
        outcome = self._outcomes[key] = updated(outcome, grading=self.job.grading)
        if outcome != stored:
            self._folder.save(outcome)
        self._failures_in_a_row = self._failures_in_a_row + 1 if outcome.status == "infrastructure" else 0
        self.on_outcome(outcome)
        if self._failures_in_a_row >= FAILURES_BEFORE_STOPPING:
            raise CtxagentError(
                f"{self._failures_in_a_row} attempts in a row failed for infrastructure, so the batch has stopped. "
                f"Run the same command to resume it. The last failure: {outcome.detail}"
            )
        return None
