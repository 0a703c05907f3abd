"""Making a run's calls again, through the real toolbox, and comparing each reply with its record."""

from collections.abc import Iterator, Sequence

from ctxagent.agent.episode import Episode, Spent
from ctxagent.agent.events import Listener
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.prompts.briefing import instructions_for, offered_tools
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.scratch import files_of_proof
from ctxagent.agent.revising.briefing import round_prompt
from ctxagent.agent.revising.sandboxes import open_workspace
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.agent.verify import format_1
from ctxagent.agent.verify.comparing import compare_replies
from ctxagent.agent.verify.conversation import LoopCheck, check_prompts
from ctxagent.agent.verify.experiment import Output
from ctxagent.agent.verify.format_1_tools import Format1Toolbox
from ctxagent.agent.verify.outputs import LEFT_OUT
from ctxagent.agent.verify.record import Session, StoredRun
from ctxagent.agent.verify.report import Remark
from ctxagent.agent.verify.twin_gate import TwinGate
from ctxagent.common.events import Notice, ignore
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.terminal import plain_text
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.trajectory import Fold, Proof, Reply, Step, ToolCall, Usage

# More is kept than the model was shown, so that a cut which falls elsewhere hides nothing that it saw.
_OUTPUT_KEPT = 4
_LEAST_OUTPUT = 100
_PROOF_OUTPUT_KEPT = 1 << 20


class Replay:
    """`issue` is the reviewer's own copy, if they have one. `secrets` are theirs too.

    It leaves `remarks` on what must be the same each time, and `outputs` for the caller to judge.
    """

    def __init__(
        self, run: StoredRun, environment: Environment, issue: Issue | None, secrets: Sequence[str], listener: Listener
    ) -> None:
        self._run = run
        self._environment = environment
        self._listener = listener
        self._checks = run.sessions[0].checks
        start, agent, snapshot = run.start, run.sessions[-1].agent, environment.snapshot
        self._secrets = [*secrets, *snapshot.secrets]
        shown = self._redactor(run.sessions[-1]).for_model
        as_recorded = Gate(snapshot, shown(start.issue), agent.evidence, start.images, start.revision)
        text, images = (issue.text, issue.images or start.images) if issue else (start.issue, start.images)
        self.gate = TwinGate(snapshot, shown(text), images, as_recorded, run.replies)
        first = run.sessions[0].briefing
        self.episode = Episode(self.gate, agent, earlier=Spent(first.tries - 1, first.spent or Usage()))
        self.outputs: dict[tuple[str, str], Output] = {}
        self.remarks = [
            each for session in run.sessions for each in check_prompts(run, session, environment, self.gate)
        ]
        self._loop = LoopCheck(run, snapshot)

    async def execute(self) -> None:
        for session in self._run.sessions:
            self._loop.begin(session)
            self._checks = session.checks
            async with open_workspace(self._environment, self.gate, self._rebuilt_files(), ignore) as workspace:
                toolbox = self._toolbox(workspace, session)
                for event in session.events:
                    if isinstance(event, Fold):
                        self._loop.fold(event)
                        self.episode.commit(event)
                    else:
                        self.episode.commit(await self._step(event, toolbox))
        self.remarks += [*self._loop.remarks, *self._check_images_left_out()]

    def _rebuilt_files(self) -> Files:
        """A resumed run began in a new sandbox, with the files whose content the trajectory had kept."""
        changes = (change for reply in self.gate.replies.values() if not reply.undone for change in reply.changes)
        kept = {change.path: change.splices is not None for change in changes}
        return {path: version.file for path, version in self.gate.tracker.files().items() if kept.get(path, True)}

    def _toolbox(self, workspace: Workspace, session: Session) -> Toolbox:
        agent, redactor, is_first = session.agent, self._redactor(session), session.briefing.output_limit is None
        limit = max(_LEAST_OUTPUT, min(session.briefing.output_limit or agent.max_output_chars, agent.max_output_chars))
        self.gate.show(round_prompt(self.gate, agent, limit, redactor.for_model).sources)
        return (Format1Toolbox if is_first else Toolbox)(
            workspace,
            self.gate,
            offered=[tool.name for tool in offered_tools(session.agent)],
            timeout=session.agent.command_timeout,
            max_timeout=agent.max_command_timeout,
            max_output=_OUTPUT_KEPT * limit if is_first else limit,  # Format 1 did not record its limit.
            output_kept=_OUTPUT_KEPT,
            instructions=None if is_first else instructions_for(agent, limit, workspace.snapshot, redactor.for_model),
            redactor=redactor,
            sees_images=lambda: not self._was_blind(self.gate.expected),
            kind=session.agent.kind,
            progress=lambda text: self._listener(Notice(text, transient=True)),
            base=self._environment,
        )

    def _redactor(self, session: Session) -> Redactor:
        if session.briefing.output_limit is None and not session.agent.redact:
            return format_1.HidesNothing()
        return Redactor(self._secrets, hides_all_from_model=session.agent.redact)

    async def _step(self, step: Step, toolbox: Toolbox) -> Step:
        step = self._loop.without_advice(step, was_interrupted=any(map(_was_abandoned, step.replies)))
        replies = [await self._call(*pair, toolbox) for pair in zip(step.turn.calls, step.replies, strict=False)]
        return updated(step, number=self.episode.steps + 1, replies=replies)

    async def _call(self, call: ToolCall, old: Reply, toolbox: Toolbox) -> Reply:
        gate = self.gate
        self._listener(Notice(f"Replaying call {len(gate.replies) + 1} of {len(self._run.replies)}", transient=True))
        is_format_1 = self._run.start.version == 1
        claimed = format_1.files_claimed(old, gate.tracker) if is_format_1 else {}
        # A reply that claims nothing of the existing tests is shown as not checked, so they need not run.
        is_thorough = old.verdict or (old.proof and old.proof.repeated) or toolbox.kind == "change"
        toolbox.checks = self._checks if is_thorough else None
        new = toolbox.abandon(call) if _was_abandoned(old) else await toolbox.call(call)
        if is_format_1 and old.proof and new.proof and not old.proof.failure:
            new = updated(new, proof=updated(new.proof, failure=None, check_files=old.proof.check_files))
        of_project_file = new.path is not None and new.path in gate.tracker.snapshot and not new.image
        pair = format_1.comparable_replies(old, new, claimed, gate.tracker) if is_format_1 else (old, new)
        found = [*compare_replies(*pair, of_project_file=of_project_file), *gate.doubts]
        gate.doubts.clear()
        if old.proof and new.proof:
            found += await self._proof_outputs(new.id, old.proof, new.proof, toolbox)
        self.remarks += [item for item in found if isinstance(item, Remark)]
        self.outputs |= {(item.where, item.subject): item for item in found if isinstance(item, Output)}
        return new

    async def _proof_outputs(self, where: str, old: Proof, new: Proof, toolbox: Toolbox) -> list[Output]:
        """A proof keeps little of a long output, and its cut moves with each timing. Such a side runs again, uncut."""
        (scratch, patch), outputs = files_of_proof(self.gate, new), []
        sides = (
            ("without", old.before, new.before, patch.without(patch.fix)),
            ("with", old.after, new.after, patch.without()),
        )
        for side, recorded, replayed, files in sides:
            if not (recorded and replayed):
                continue
            text = replayed.output
            raw = isinstance(toolbox, Format1Toolbox)  # That release kept a terminal's escapes.
            has_escapes = raw and plain_text(recorded.output) != recorded.output
            if text != recorded.output and (
                LEFT_OUT.search(text) or has_escapes or (raw and LEFT_OUT.search(recorded.output))
            ):
                timeout = toolbox.time_limit(self.gate.replies[new.source].timeout)
                async with (
                    patched_environment(self._environment, files, ignore) as patched,
                    Forks(self._environment, patched).open({**scratch, **files}, new.seed) as fork,
                ):
                    outcome = await fork.run(new.command, timeout=timeout, max_output=_PROOF_OUTPUT_KEPT, raw=raw)
                text = text if outcome.limit else toolbox.redactor.for_model(outcome.output)
            outputs.append(Output(where, f"The proof's output {side} the fix", recorded.output, text))
        return outputs

    def _check_images_left_out(self) -> Iterator[Remark]:
        missing = self._run.start.missing_images
        possible = [[*missing, *self.gate.images_left_out(sees_images=sees)] for sees in (False, True)]
        if self._run.end.images_left_out not in possible:
            message = "The steps do not bear out the end record's `images_left_out`."
            yield Remark(kind="contradicted", where="end", message=message)

    def _was_blind(self, old: Reply) -> bool:
        """Whether the model could see is not stored. Taking it for blind lets nothing pass that otherwise would not."""
        if old.image or any(cited.crop or (cited.region and cited.verdict == "valid") for cited in old.citations):
            return False
        left_out = set(self._run.end.images_left_out) - set(self._run.start.missing_images)
        return bool(left_out) or "cannot be shown images" in old.text


def _was_abandoned(reply: Reply) -> bool:
    return not reply.shown_output and "Error: The run was interrupted" in reply.text[:50]
