"""One run from start to end: its sandbox, policy and loop, and the files that it leaves whatever happens."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.environment import checking_environment, prepare_environment
from ctxagent.agent.episode import Episode, Spent
from ctxagent.agent.events import Listener
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.history import History
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.loop import run_loop
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy
from ctxagent.agent.prompts.briefing import Project, instructions_for, new_history, output_limit, task_prompt
from ctxagent.agent.result import SUCCESSES, Result, result_of, with_round
from ctxagent.agent.revising.briefing import round_prompt
from ctxagent.agent.revising.sandboxes import open_workspace
from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME, set_aside_earlier_run
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.common.digests import digest
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.files import write_atomically
from ctxagent.common.log import debug_log_in
from ctxagent.common.records import updated
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import Briefing, End, Fold, Interdiff, Start, Step, StopReason, Usage
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, TrajectoryWriter

_ENDS_ONE_TRY = ("submitted", "steps", "window", "repeating")

_log = logging.getLogger(__name__)


class Resources(NamedTuple):
    """What a run needs and may share with others: a policy, and an environment with its set-up done.

    A rollout's reward comes from hidden tests, so it gets `only_proof`: no repeats, existing tests or required checks.
    """

    policy: Policy
    environment: Environment
    sandbox: str
    only_proof: bool = False


async def open_resources(
    stack: contextlib.AsyncExitStack, snapshot: Snapshot, config: Config, issue: str, listener: Listener
) -> Resources:
    # Quick checks come before slow work: the sandbox and the model, and only then set-up.
    backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
    stack.callback(backend.close)
    policy = await stack.enter_async_context(open_policy(config, listener))
    listener(Notice(f"Model: {policy.model} ({policy.kind}). Sandbox: {backend.description}."))
    environment = await prepare_environment(stack, backend, snapshot, config, listener)
    await stack.enter_async_context(checking_environment(environment, config, issue, listener))
    return Resources(policy, environment, backend.name)


class Run:
    """Tries an issue until a proof holds or the tries run out, and writes the trajectory and the patch into `out`.

    `earlier` holds the records of a run that is being resumed. Runs that share a seed differ by their `draw`.
    What is `spent_by_others` counts against this run's limits on cost and tokens.
    """

    def __init__(
        self,
        start: Start,
        snapshot: Snapshot,
        config: Config,
        out: Path,
        listener: Listener,
        earlier: list[Briefing | Step | Fold] | None = None,
        draw: int = 0,
        temperature: float | None = None,
        spent_by_others: Callable[[], Usage] = Usage,
    ) -> None:
        self._start = start
        self._snapshot = snapshot
        self._config = config
        self._out = out
        self._listener = listener
        self._earlier = earlier or []
        self._draw = draw
        self._temperature = temperature
        self._spent_by_others = spent_by_others
        self._redactor = redactor_for(config, snapshot.secrets)
        self._issue = self._redactor.for_model(start.issue)
        self._writer = TrajectoryWriter(out / TRAJECTORY_NAME, self._redactor.values)
        if earlier is None:
            self._writer.append(start)
        self._episode = self._new_episode(Spent())
        self._episode.replay(self._earlier)
        self._policy: Policy | None = None
        self.result: Result | None = None

    @property
    def gate(self) -> Gate:
        return self._episode.gate

    @property
    def usage(self) -> Usage:
        return self._episode.usage

    @property
    def has_submitted(self) -> bool:
        return any(reply.final for reply in self.gate.replies.values())

    async def execute(self, shared: Resources | None = None) -> Result:
        """Run to the end. The patch and the end record are written also after an error or a cancellation."""
        with debug_log_in(self._out, self._redactor.for_publishing):
            try:
                with explained_os_errors():
                    async with contextlib.AsyncExitStack() as stack:
                        resources = shared or await open_resources(
                            stack, self._snapshot, self._config, self._issue, self._listener
                        )
                        reason = "submitted" if self.has_submitted else await self._try(resources)
                        while self._deserves_another_try(reason):
                            self._start_afresh(reason)
                            reason = await self._try(resources)
            except CtxagentError as error:
                _log.debug("The run failed", exc_info=True)
                return self._finish("error", error)
            except (asyncio.CancelledError, KeyboardInterrupt):
                self._finish("interrupted")
                raise
            except Exception as bug:
                _log.debug("The run crashed", exc_info=True)
                self._finish("error", CtxagentError(f"A bug in ctxagent: {bug!r}"))
                raise
            return await asyncio.to_thread(self._finish, reason)  # It runs git, which other runs need not wait for.

    def stop(self, reason: StopReason, error: CtxagentError | None = None) -> Result:
        """End a run that will not be executed. One that has ended stays as it is."""
        return self.result or (self._finish("submitted") if self.has_submitted else self._finish(reason, error))

    async def _try(self, resources: Resources) -> StopReason:
        """Start a sandbox, brief the model, and run the loop."""
        agent, (policy, environment, sandbox, only_proof) = self._config.agent, resources
        files = {path: version.file for path, version in self.gate.tracker.files().items()}
        async with open_workspace(environment, self.gate, files, self._progress) as workspace:
            self._policy, history = policy, self._brief(policy, environment, sandbox)
            limit = output_limit(agent, policy.window)
            toolbox = Toolbox(
                workspace,
                self.gate,
                offered=[tool.name for tool in history.tools],
                timeout=agent.command_timeout,
                max_timeout=agent.max_command_timeout,
                max_output=limit,
                instructions=instructions_for(agent, limit, self._snapshot, self._redactor.for_model),
                redactor=self._redactor,
                sees_images=lambda: policy.sees_images,
                kind=agent.kind,
                checks=None if only_proof and agent.kind == "fix" else self._config.checks,
                progress=self._progress,
                base=environment,
            )
            self._progress("Working")
            return await run_loop(self._episode, history, policy, toolbox)

    def _progress(self, text: str) -> None:
        self._listener(Notice(text, transient=True))

    def _brief(self, policy: Policy, environment: Environment, sandbox: str) -> History:
        """Write the conversation so far for this policy, and record what it is told."""
        agent, start, tries = self._config.agent, self._start, self._episode.tries
        checks, has_history = self._config.checks, self._snapshot.git.history is not None
        project = Project(
            environment.recipe.test_commands(checks), checks.required, has_history, self._redactor.for_model
        )
        task = task_prompt(agent, policy.window, self._issue, self._snapshot, start.missing_images, project)
        of_round = round_prompt(self.gate, agent, output_limit(agent, policy.window), self._redactor.for_model)
        self.gate.show(of_round.sources)
        task = of_round.after(task)
        draw = self._draw * agent.tries + tries - 1
        history = new_history(agent, policy.window, task, images=start.images, draw=draw, temperature=self._temperature)
        history.replay(self._earlier)
        briefings = [event for event in self._earlier if isinstance(event, Briefing)]
        if any((briefing.model, briefing.policy) != (policy.model, policy.kind) for briefing in briefings):
            history.forget_model_state()
        briefing = Briefing(
            model=policy.model,
            policy=policy.kind,
            sandbox=sandbox,
            evidence=agent.evidence,
            system_prompt=history.system,
            task_prompt=history.task,
            config=storable_settings(self._config),
            tries=tries,
            spent=self.usage,
            output_limit=output_limit(agent, policy.window),
        )
        self._writer.append(briefing)
        _log.debug("Try %d: %s (%s) in %s, with %s", tries, policy.model, policy.kind, sandbox, briefing.config)
        if start.images and not policy.sees_images:
            names = ", ".join(image.name for image in start.images)
            self._listener(Notice(f"Warning: {policy.model} cannot be shown images. Left out: {names}."))
        return history

    def _new_episode(self, earlier: Spent) -> Episode:
        gate = Gate(self._snapshot, self._issue, self._config.agent.evidence, self._start.images, self._start.revision)
        return Episode(gate, self._config.agent, self._save, earlier, self._spent_by_others)

    def _save(self, event: Step | Fold) -> None:
        self._writer.append(event)
        self._listener(event)

    def _deserves_another_try(self, reason: StopReason) -> bool:
        can_go_on = self._episode.tries < self._config.agent.tries and reason in _ENDS_ONE_TRY
        return can_go_on and self._episode.end(reason).status not in SUCCESSES

    def _start_afresh(self, reason: StopReason) -> None:
        """Put the failed try's files aside, and begin a new trajectory."""
        failed = self._episode
        self._finish(reason)
        kept = set_aside_earlier_run(self._out, with_rounds=False)
        self._writer.append(self._start)
        self._episode = self._new_episode(Spent(failed.tries, failed.usage, failed.seconds))
        self._earlier, self.result = [], None
        self._listener(Notice(f"No proof. Try {self._episode.tries} starts afresh; the last is kept in {kept}."))

    def _finish(self, reason: StopReason, error: CtxagentError | None = None) -> Result:
        """Write the patch and the end record."""
        _log.debug("Stopped after %d steps: %s", self._episode.steps, reason)
        patch = interdiff = b""
        try:
            with explained_os_errors():
                patch = make_patch(self.gate.tracker.patch())
                write_atomically(self._out / PATCH_NAME, patch)
                if self._start.revision:
                    interdiff = make_patch(self.gate.tracker.interdiff())
                    write_atomically(self._out / INTERDIFF_NAME, interdiff)
                end = self._end(reason, error, patch, interdiff)
                self._writer.append(end)
        except CtxagentError as failure:
            error = error or failure
            end = self._end("error", error, patch, interdiff)
        self.result = result_of(end, patch, self._start.repo, self._out, error.exit_code if error else None)
        self.result = with_round(self.result, self._start, end, interdiff)
        return self.result

    def _end(self, reason: StopReason, error: CtxagentError | None, patch: bytes, interdiff: bytes) -> End:
        end = self._episode.end(reason, self._redactor.for_model(str(error)) if error else None)
        unseen = self.gate.images_left_out(sees_images=self._policy is None or self._policy.sees_images)
        if self._start.revision:
            evidence = list(self.gate.tracker.interdiff_evidence())
            end = updated(end, interdiff=Interdiff(sha256=digest(interdiff), evidence=evidence))
        return updated(end, images_left_out=[*self._start.missing_images, *unseen], patch_sha256=digest(patch))


def new_start(repo: str, commit: str | None, snapshot: Snapshot, issue: Issue) -> Start:
    return Start(
        ctxagent=version("ctxagent"),
        started_at=datetime.now(UTC).isoformat(),  # Its fraction tells apart runs that are otherwise alike.
        repo=repo,
        commit=commit,
        tree=snapshot.digest,
        issue=issue.text,
        issue_url=issue.url,
        images=list(issue.images),
        missing_images=list(issue.missing_images),
        history=snapshot.git.history.record() if snapshot.git.history else None,
    )


def storable_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(
        mode="json", exclude_defaults=True, exclude={"version": True, "share": True, "model": {"api_key"}}
    )
