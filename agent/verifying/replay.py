"""Making a run's calls again, through the real toolbox, and comparing each reply with its record."""

from collections.abc import Sequence

from ctxagent.agent.briefing import new_history
from ctxagent.agent.episode import Episode
from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.issue import Issue
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.agent.verifying.comparing import compare_replies
from ctxagent.agent.verifying.record import Session, StoredRun
from ctxagent.agent.verifying.report import Remark
from ctxagent.agent.verifying.twin_gate import TwinGate
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.secrets import redact_secrets
from ctxagent.store.trajectory import Fold, Reply, Step, ToolCall

# More is kept than the model was shown, so that a cut which falls elsewhere hides nothing that it saw.
_OUTPUT_KEPT = 4


class Replay:
    """`issue` is the reviewer's own copy, if they have one. `secrets` are theirs too."""

    def __init__(
        self, run: StoredRun, environment: Environment, issue: Issue | None, secrets: Sequence[str], listener: Listener
    ) -> None:
        self._run = run
        self._environment = environment
        self._secrets = list(secrets)
        self._listener = listener
        start, agent, snapshot = run.start, run.sessions[-1].agent, environment.snapshot
        shown = redact_secrets if agent.redact else str
        as_recorded = Gate(snapshot, shown(start.issue), agent.evidence, start.images)
        text, images = (issue.text, issue.images or start.images) if issue else (start.issue, start.images)
        self.gate = TwinGate(snapshot, shown(text), images, as_recorded)
        self.episode = Episode(new_history(agent), self.gate, agent, lambda event: None)
        self.remarks: list[Remark] = []

    async def execute(self) -> None:
        for session in self._run.sessions:
            async with await Workspace.start(self._environment, self._rebuilt_files()) as workspace:
                toolbox = self._toolbox(workspace, session)
                for event in session.events:
                    self.episode.commit(event if isinstance(event, Fold) else await self._step(event, toolbox))

    def _rebuilt_files(self) -> Files:
        """A resumed run began in a new sandbox, with the files whose content the trajectory had kept."""
        changes = (change for reply in self.gate.replies.values() if not reply.undone for change in reply.changes)
        kept = {change.path: change.splices is not None for change in changes}
        return {path: version.file for path, version in self.gate.ledger.files().items() if kept[path]}

    def _toolbox(self, workspace: Workspace, session: Session) -> Toolbox:
        return Toolbox(
            workspace,
            self.gate,
            offered=[tool.name for tool in new_history(session.agent).tools],
            timeout=session.agent.command_timeout,
            max_output=_OUTPUT_KEPT * session.agent.max_output_chars,
            secrets=self._secrets,
            hides_credentials=session.agent.redact,
        )

    async def _step(self, step: Step, toolbox: Toolbox) -> Step:
        replies = [await self._call(*pair, toolbox) for pair in zip(step.turn.calls, step.replies, strict=False)]
        return step.model_copy(update={"number": self.episode.steps + 1, "replies": replies})

    async def _call(self, call: ToolCall, old: Reply, toolbox: Toolbox) -> Reply:
        gate = self.gate
        self._listener(Notice(f"Replaying call {len(gate.replies) + 1} of {len(self._run.replies)}", transient=True))
        gate.expected, gate.sees_images = old, lambda: not self._was_blind(old)
        was_abandoned = not old.shown_output and "Error: The run was interrupted" in old.text[:50]
        new = toolbox.abandon(call) if was_abandoned else await toolbox.call(call)
        of_project_file = new.path is not None and new.path in gate.ledger.snapshot and not new.image
        self.remarks += [*compare_replies(old, new, of_project_file=of_project_file), *gate.doubts]
        gate.doubts.clear()
        return new

    def _was_blind(self, old: Reply) -> bool:
        """Whether the model could see is not stored. Taking it for blind lets nothing pass that otherwise would not."""
        if old.image or any(cited.crop or (cited.region and cited.verdict == "valid") for cited in old.citations):
            return False
        left_out = set(self._run.end.images_left_out) - set(self._run.start.missing_images)
        return bool(left_out) or "cannot be shown images" in old.text
