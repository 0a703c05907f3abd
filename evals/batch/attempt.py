"""One attempt at one task: get a patch, and grade it."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ctxagent.agent.best_of.attempts import BestOf
from ctxagent.agent.best_of.judging import best_of_judge, decide, judge_digest
from ctxagent.agent.events import Listener
from ctxagent.agent.issues.image_links import link_name
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.judge.judge import Judge
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy
from ctxagent.agent.result import Result
from ctxagent.agent.run import Resources, Run, new_start
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.diffs import patch_bytes
from ctxagent.common.digests import digest, digest_of_value
from ctxagent.common.errors import (
    CtxagentError,
    DiskFullError,
    ImageMissingError,
    InputError,
    PullLimitError,
    explained_os_errors,
)
from ctxagent.common.events import Notice, ignore
from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.common.records import updated
from ctxagent.common.text import encodable, redact
from ctxagent.evals.batch import mini
from ctxagent.evals.batch.best_of import grade_best_of
from ctxagent.evals.batch.folder import OUTCOME_NAME, read_outcome
from ctxagent.evals.grading.cache import GradeCache
from ctxagent.evals.grading.forgery import Controls
from ctxagent.evals.grading.grade import Grade, grade, grader_version
from ctxagent.evals.grading.runner import TestRunner
from ctxagent.evals.tasks.assets import files_for_tests, issue_of
from ctxagent.evals.tasks.trees import gold_patch
from ctxagent.evals.tasks.workbench import Stage, Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.store.best_of import BestOfRecord, read_best_of
from ctxagent.store.config import Config
from ctxagent.store.evaluation import Effort, Outcome, UngradedStatus
from ctxagent.store.records import read_record
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Briefing, End, Fold, Start, Step
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

EFFORT_NAME = "effort.json"

Harness = Literal["ctxagent", "mini", "gold", "predictions"]


@dataclass(frozen=True)
class Job:
    """What all attempts of a batch share. `harness` says where patches come from.

    Attempts that are `for_training` skip the checks on `submit` that no reward uses, and share their grades.
    """

    config: Config
    harness: Harness
    test_timeout: float
    grading_network: bool
    out: Path
    for_training: bool = False

    @property
    def testing(self) -> str:
        """The settings that decide a grade."""
        sandbox = self.config.sandbox.model_dump(exclude={"kind", "setup_timeout", "image_budget_gb"})
        settings = {"grader": grader_version(), "timeout": self.test_timeout, "network": self.grading_network}
        return " ".join(f"{name}={value}" for name, value in (settings | sandbox).items())

    @property
    def grading(self) -> str:
        """The settings whose change costs no new episode: an outcome is only worked out again."""
        has_judge = self.harness == "ctxagent" and self.config.agent.best_of > 1
        return f"{self.testing} judge={judge_digest(self.config)}" if has_judge else self.testing


@dataclass(frozen=True)
class Attempt:
    """The `number`th attempt at a task. With a `prediction`, that patch is graded and no agent runs."""

    task: Task
    number: int
    prediction: str | None = None

    @property
    def inputs(self) -> str:
        return digest_of_value((self.task.model_dump(exclude_defaults=True), self.prediction), 16)

    def outcome(self, **fields: Any) -> Outcome:
        task = self.task
        labels = {"instance_id": task.instance_id, "repo": task.repo, "difficulty": task.difficulty}
        return Outcome(attempt=self.number, inputs=self.inputs, **labels, **fields)


class Worker:
    """Carries out attempts on this machine, any number at once."""

    def __init__(self, job: Job, bench: Workbench, policy: Policy | None, judge: Judge | None = None) -> None:
        self._job = job
        self._bench = bench
        self._policy = policy
        self._judge = judge
        self.model = policy.model if policy else job.harness
        # Episodes mostly wait for the model. Tests use the CPU, and would time out if they all ran at once.
        self._cores = asyncio.Semaphore(os.cpu_count() or 1)
        self._controls: defaultdict[tuple[str, ...], Controls] = defaultdict(Controls)
        self._grades = GradeCache()

    async def perform(self, attempt: Attempt, folder: Path) -> Outcome:
        """Get a patch and grade it, without redoing what an earlier try left in `folder`."""
        effort = None
        try:
            with explained_os_errors():
                make_private_folder(folder)
                if stored := await self._kept_outcome(attempt, folder):
                    return stored
                if self._job.harness == "predictions" and not (attempt.prediction or "").strip():
                    return attempt.outcome(status="empty_patch")
                fingerprint = await self._bench.fingerprint(attempt.task)
                async with self._bench.stage(attempt.task) as stage:
                    await self._judge_again(folder)
                    effort = await self._write_patch(attempt, stage, folder)
                    grade_in = partial(self._outcome, attempt, stage, fingerprint)
                    if best_of := read_best_of(folder):
                        effort = _effort_of_winner(best_of, folder)
                        kept = partial(self._stored_grade, attempt, self._job.testing)
                        outcome = await grade_best_of(best_of, folder, kept, grade_in)
                    else:
                        outcome = await grade_in(folder)
            return updated(outcome, effort=effort)
        except (DiskFullError, PullLimitError):  # Every later attempt would fail too.
            raise
        except CtxagentError as error:
            detail = redact(str(error), self._job.config.model.secrets)
            return attempt.outcome(status=_error_status(error), detail=detail, effort=effort)

    async def _kept_outcome(self, attempt: Attempt, folder: Path) -> Outcome | None:
        stored = await self._stored_grade(attempt, self._job.grading, folder)
        return None if stored and stored.best_of and stored.best_of.judged == "failed" else stored

    async def _stored_grade(self, attempt: Attempt, settings: str, folder: Path) -> Outcome | None:
        """Return the outcome in `folder` if all that decides it is unchanged. A removed image is no change."""
        stored = read_outcome(folder / OUTCOME_NAME)
        if not (stored and stored.is_graded and (stored.inputs, stored.grading) == (attempt.inputs, settings)):
            return None
        if not (folder / PATCH_NAME).exists() or await self._bench.image_id(attempt.task) not in ("", stored.image_id):
            return None
        return stored if stored.graded_on == _graded_on(await self._bench.fingerprint(attempt.task), folder) else None

    async def _write_patch(self, attempt: Attempt, stage: Stage, folder: Path) -> Effort | None:
        task, config = attempt.task, self._job.config
        if self._policy is None:
            patch = gold_patch(task, stage.source) if attempt.prediction is None else attempt.prediction
            write_atomically(folder / PATCH_NAME, patch_bytes(patch))
            return None
        if stored := read_record(Effort, folder / EFFORT_NAME):
            return stored
        issue = encodable(task.problem_statement).replace("\r\n", "\n").strip()
        if not issue:
            raise InputError("`problem_statement` is empty, so there is nothing to solve.")
        environment = await self._bench.for_agent(task, stage)
        if self._job.harness == "mini":
            patch, effort = await mini.run_mini(issue, environment, config, self._policy.model, folder)
            unseen = [link_name(asset.url) for asset in task.image_assets.problem_statement]
            effort = updated(effort, images_left_out=unseen)
            write_atomically(folder / PATCH_NAME, patch_bytes(patch))
        else:
            shared = Resources(self._policy, environment, self._bench.backend.name, self._job.for_training)
            effort = await self._solve(attempt, await issue_of(task, issue), shared, folder)
        write_atomically(folder / EFFORT_NAME, effort.model_dump_json().encode())
        return effort

    async def _solve(self, attempt: Attempt, issue: Issue, shared: Resources, folder: Path) -> Effort:
        task, config, snapshot = attempt.task, self._job.config, shared.environment.snapshot
        start = new_start(task.repo or task.instance_id, task.base_commit or None, snapshot, issue)
        run: Run | BestOf
        if config.agent.best_of > 1:
            run = BestOf(start, snapshot, config, folder, ignore, attempt.number - 1, self._judge, self._cores)
        else:
            start, earlier = _resumed(start, folder)
            run = Run(start, snapshot, config, folder, ignore, earlier, attempt.number - 1)
        result = await run.execute(shared)
        # An issue that does not fit the model's window is a failed attempt. Any other error is worth another try.
        if result.error and result.exit_code != InputError.exit_code:
            raise CtxagentError(result.error)
        return _effort(result)

    async def _judge_again(self, folder: Path) -> None:
        """Put stored best-of-N attempts before the judge, unless this judge has already scored them."""
        config, best_of = self._job.config, read_best_of(folder)
        if best_of is None or not (folder / EFFORT_NAME).exists():
            return
        if not (best_of.judge and best_of.judge.scores and best_of.judge.settings == judge_digest(config)):
            await decide(best_of, folder, config, self._judge, ignore, everyone=True)

    async def _outcome(self, attempt: Attempt, stage: Stage, fingerprint: str, folder: Path) -> Outcome:
        """Grade the patch in `folder`. `fingerprint` identifies the task's tree and environment."""
        image_id = await self._bench.image_id(attempt.task)
        identity = Attempt(attempt.task, 1).inputs, fingerprint, image_id
        grade_it = partial(self._grade, attempt.task, stage, self._controls[identity], folder)
        if self._job.for_training and self._job.harness != "gold":  # A reference fix is run to try the sandbox.
            graded = await self._grades.get((identity, self._job.testing, _graded_on(fingerprint, folder)), grade_it)
        else:
            graded = await grade_it()
        status = "malformed" if (self._job.harness, graded.status) == ("gold", "patch_failed") else graded.status
        return attempt.outcome(
            status=status,
            detail=f"{graded.detail} {stage.note}".strip(),
            official=graded.official,
            limit=graded.limit,
            changes_nothing=graded.changes_nothing,
            grading=self._job.testing,
            graded_on=_graded_on(fingerprint, folder),
            image_id=image_id,
        )

    async def _grade(self, task: Task, stage: Stage, controls: Controls, folder: Path) -> Grade:
        patch = (folder / PATCH_NAME).read_bytes().decode(errors="surrogateescape")
        if not patch.strip():
            return Grade("empty_patch")
        environment = await self._bench.for_grading(task, stage, network=self._job.grading_network)
        runner = await asyncio.to_thread(
            TestRunner,
            task,
            stage.source,
            environment,
            untouched=stage.image is not None,
            timeout=self._job.test_timeout,
            cores=self._cores,
            assets=await files_for_tests(task),
        )
        return await grade(runner, controls, self._job.config.sandbox, patch, folder, compare=self._job.for_training)


@contextlib.asynccontextmanager
async def open_worker(job: Job, listener: Listener, policy: Policy | None = None) -> AsyncIterator[Worker]:
    """Open the sandbox back end, the judge and, unless one is given, the policy that the job names."""
    async with contextlib.AsyncExitStack() as stack:
        backend = await asyncio.to_thread(open_backend, job.config.sandbox)
        stack.callback(backend.close)
        if policy is None and job.harness in ("ctxagent", "mini"):
            policy = await stack.enter_async_context(open_policy(job.config, listener))
        if job.harness == "mini":
            await asyncio.to_thread(mini.load)
        judge = None
        if policy and job.config.agent.best_of > 1:
            judge = await stack.enter_async_context(best_of_judge(job.config, listener, policy))
        bench = Workbench(backend, job.config.environment, lambda text: listener(Notice(text, True)), [job.out])
        yield Worker(job, bench, policy, judge)
        # Training, and a batch that was cut short, will need their images again.
        if not job.for_training:
            await bench.remove_images()


def _graded_on(fingerprint: str, folder: Path) -> str:
    return digest(fingerprint.encode() + (folder / PATCH_NAME).read_bytes(), 16)


def _error_status(error: CtxagentError) -> UngradedStatus:
    if isinstance(error, ImageMissingError):
        return "image_missing"
    return "malformed" if isinstance(error, InputError) else "infrastructure"


def _resumed(start: Start, folder: Path) -> tuple[Start, list[Briefing | Step | Fold] | None]:
    with contextlib.suppress(InputError):
        stored = read_trajectory(folder)
        if (stored.start.tree, stored.start.issue) == (start.tree, start.issue):
            return stored.start, stored.events
    (folder / TRAJECTORY_NAME).unlink(missing_ok=True)
    return start, None


def _effort(ended: Result | End) -> Effort:
    return Effort(**{name: getattr(ended, name) for name in Effort.model_fields.keys() - {"version"}})


def _effort_of_winner(best_of: BestOfRecord, folder: Path) -> Effort | None:
    end = read_trajectory(folder).end
    return updated(_effort(end), usage=best_of.usage, seconds=best_of.seconds) if end else None
