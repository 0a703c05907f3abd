"""One run from start to end: its sandbox, policy and loop, and the files that it leaves whatever happens."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.episode import Episode
from ctxagent.agent.events import Listener
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.loop import run_loop
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy
from ctxagent.agent.prompts.briefing import instruct, new_history, set_task
from ctxagent.agent.result import Result, result_of
from ctxagent.agent.run_folder import PATCH_NAME, set_aside_earlier_run
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.files import write_atomically
from ctxagent.common.records import updated
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import Config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import Briefing, End, Fold, Start, Step, StopReason, Usage
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, TrajectoryWriter


class Resources(NamedTuple):
    policy: Policy
    environment: Environment
    sandbox: str


async def open_resources(
    stack: contextlib.AsyncExitStack, snapshot: Snapshot, config: Config, listener: Listener
) -> Resources:
    # Quick checks come before slow work: the sandbox and the model, and only then set-up.
    backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
    stack.callback(backend.close)
    policy = await stack.enter_async_context(open_policy(config, listener))
    listener(Notice(f"Model: {policy.model} ({policy.kind}). Sandbox: {backend.description}."))
    recipe = choose_recipe(snapshot, config.environment)
    if names := config.environment.secrets:
        listener(Notice(f"Set-up is given these secrets: {', '.join(names)}."))
    environment = await backend.prepare(snapshot, recipe, lambda text: listener(Notice(text, True)))
    stack.callback(environment.close)
    for warning in environment.warnings:
        listener(Notice(f"Warning: {warning}"))
    return Resources(policy, environment, backend.name)


_ENDS_ONE_TRY = ("submitted", "steps", "window", "repeating")


@dataclass
class Run:
    """`earlier` holds the records of a run that is being resumed. Runs that share a seed differ by their `draw`.

    What is `spent_by_others` counts against this run's limits on cost and tokens.
    """

    start: Start
    snapshot: Snapshot
    config: Config
    out: Path
    listener: Listener
    earlier: list[Briefing | Step | Fold] | None = None
    draw: int = 0
    temperature: float | None = None
    spent_by_others: Callable[[], Usage] = Usage
    result: Result | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._redactor = redactor_for(self.config, self.snapshot.secrets)
        self._begin()

    def _begin(self) -> None:
        self.writer = TrajectoryWriter(self.out / TRAJECTORY_NAME, self._redactor.values)
        if self.earlier is None:
            self.writer.append(self.start)
        agent = self.config.agent
        self._issue = self._redactor.for_model(self.start.issue)
        gate = Gate(self.snapshot, self._issue, agent.evidence, self.start.images)
        self._episode = Episode(new_history(agent), gate, agent, self._save)
        self._episode.history.images = self.start.images
        self._episode.spent_by_others = self.spent_by_others
        for event in self.earlier or []:
            if isinstance(event, Briefing):
                self._episode.tries, self._episode.usage = event.tries, event.spent or self._episode.usage
            else:
                self._episode.replay(event)

    @property
    def gate(self) -> Gate:
        return self._episode.gate

    @property
    def usage(self) -> Usage:
        return self._episode.usage

    @property
    def has_submitted(self) -> bool:
        return any(reply.final for reply in self.gate.replies.values())

    def stop(self, reason: StopReason, error: CtxagentError | None = None) -> Result:
        """End a run that will not be executed. One that has ended stays as it is."""
        return self.result or (self._finish("submitted") if self.has_submitted else self._finish(reason, error))

    async def execute(self, shared: Resources | None = None) -> Result:
        """The patch and the end record are written also after an error or a cancellation."""
        try:
            with explained_os_errors():
                async with contextlib.AsyncExitStack() as stack:
                    resources = shared or await open_resources(stack, self.snapshot, self.config, self.listener)
                    reason = "submitted" if self.has_submitted else await self._work(resources)
                    while self._deserves_another_try(reason):
                        self._start_afresh(reason)
                        reason = await self._work(resources)
        except CtxagentError as error:
            return self._finish("error", error)
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._finish("interrupted")
            raise
        except Exception as bug:
            self._finish("error", CtxagentError(f"A bug in ctxagent: {bug!r}"))
            raise
        return await asyncio.to_thread(self._finish, reason)  # It runs git, which other episodes need not wait for.

    async def _work(self, resources: Resources) -> StopReason:
        config, (policy, environment, sandbox) = self.config, resources
        files = {path: version.file for path, version in self._episode.gate.tracker.files().items()}
        async with await Workspace.start(environment, files) as workspace:
            self._brief(policy, sandbox)
            self.gate.sees_images = lambda: policy.sees_images
            if self.start.images and not policy.sees_images:
                names = ", ".join(image.name for image in self.start.images)
                self.listener(Notice(f"Warning: {policy.model} cannot be shown images. Left out: {names}."))
            self._episode.start_clock()
            toolbox = Toolbox(
                workspace,
                self._episode.gate,
                offered=[tool.name for tool in self._episode.history.tools],
                timeout=config.agent.command_timeout,
                # At about three characters a token, one reply takes at most a sixth of the window.
                max_output=min(config.agent.max_output_chars, (policy.window or 1 << 30) // 2),
                redactor=self._redactor,
            )
            self.listener(Notice("Working", transient=True))
            return await run_loop(self._episode, policy, toolbox)

    def _deserves_another_try(self, reason: StopReason) -> bool:
        can_go_on = self._episode.tries < self.config.agent.tries and reason in _ENDS_ONE_TRY
        return can_go_on and self._episode.end(reason).status != "proven"

    def _start_afresh(self, reason: StopReason) -> None:
        failed, self.earlier = self._episode, None
        self._finish(reason)
        kept, self.result = set_aside_earlier_run(self.out), None
        self._begin()
        self._episode.follow(failed)
        self.listener(Notice(f"No proof. Try {self._episode.tries} starts afresh; the last is kept in {kept}."))

    def _brief(self, policy: Policy, sandbox: str) -> None:
        history, agent = self._episode.history, self.config.agent
        instruct(history, agent, policy.window)
        set_task(history, self._issue, self.snapshot, self.start.missing_images)
        history.draw = self.draw * agent.tries + self._episode.tries - 1
        history.temperature = self.temperature
        briefings = [event for event in self.earlier or [] if isinstance(event, Briefing)]
        if any((briefing.model, briefing.policy) != (policy.model, policy.kind) for briefing in briefings):
            history.forget_model_state()
        briefing = Briefing(
            model=policy.model,
            policy=policy.kind,
            sandbox=sandbox,
            evidence=agent.evidence,
            system_prompt=history.system,
            task_prompt=history.task,
            config=storable_settings(self.config),
            tries=self._episode.tries,
            spent=self.usage,
        )
        self.writer.append(briefing)

    def _save(self, event: Step | Fold) -> None:
        self.writer.append(event)
        self.listener(event)

    def _finish(self, reason: StopReason, error: CtxagentError | None = None) -> Result:
        patch = b""
        try:
            with explained_os_errors():
                patch = make_patch(self._episode.gate.tracker.patch())
                write_atomically(self.out / PATCH_NAME, patch)
                end = self._end(reason, error, patch)
                self.writer.append(end)
        except CtxagentError as failure:
            error = error or failure
            end = self._end("error", error, patch)
        self.result = result_of(end, patch, self.start.repo, self.out, error.exit_code if error else None)
        return self.result

    def _end(self, reason: StopReason, error: CtxagentError | None, patch: bytes) -> End:
        end = self._episode.end(reason, self._redactor.for_model(str(error)) if error else None)
        left_out = [*self.start.missing_images, *self.gate.images_left_out()]
        return updated(end, images_left_out=left_out, patch_sha256=sha256(patch).hexdigest())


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
    )


def storable_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(
        mode="json", exclude_defaults=True, exclude={"version": True, "share": True, "model": {"api_key"}}
    )
