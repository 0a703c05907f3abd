"""Carrying out tool calls in a workspace, behind the gate."""

import asyncio
import logging
import posixpath
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ctxagent.agent.gate.change_records import to_records
from ctxagent.agent.gate.gate import Gate, Review
from ctxagent.agent.gate.roles import Proposal
from ctxagent.agent.gate.source import paths_named_in
from ctxagent.agent.prompts.instructions import Instructions
from ctxagent.agent.proof.verdict import Examiner
from ctxagent.agent.tools import shell_replies, text_files
from ctxagent.agent.tools.arguments import Action, Bash, Edit, ToolError, View, own_words, parse_action
from ctxagent.agent.tools.changes import corruption_in, describe_changes, loss_in
from ctxagent.agent.tools.old_commits import OldCommits
from ctxagent.agent.tools.old_secrets import OldSecrets
from ctxagent.agent.tools.submit import submit
from ctxagent.agent.tools.text_files import Replaced
from ctxagent.common import shell_text
from ctxagent.common.errors import DiskFullError, InputError
from ctxagent.common.events import ignore
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.files import EXECUTABLE, REGULAR, Change, File, relative
from ctxagent.sandbox.output import shorten
from ctxagent.sandbox.shell import FileOperationError
from ctxagent.sandbox.workspace import CommandResult, Opened, Workspace
from ctxagent.store.config import ChecksConfig, PatchKind
from ctxagent.store.images import is_image, load_image
from ctxagent.store.trajectory import Reply, ToolCall

_EDIT_CONTEXT_LINES, _EDIT_CONTEXT_COLUMNS = 3, 200
_INSTRUCTIONS_AT_ONCE = 3
_log = logging.getLogger(__name__)

_UNDONE = "Everything that this call wrote was undone."
_NOT_SAVED = "The output could not be saved in /tmp. Run the command again, through `grep` or `sed`."


@dataclass
class _Result:
    """The reply is `heading`, `output` and `notes`. Only `output` can be cited."""

    heading: str = ""
    output: str = ""
    notes: list[str] = field(default_factory=list)
    review: Review | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Toolbox:
    """Runs each call of the model, has the gate review what it changed, and writes the reply.

    `sees_images` is asked each time, because a server may refuse images only once it is sent one. A reply holds
    `max_output` characters of output. A replay keeps several times as much of a command's, by `output_kept`.
    `base` is the environment without the patch, if the workspace has another.
    """

    workspace: Workspace
    gate: Gate
    offered: list[str]
    timeout: float
    max_output: int
    redactor: Redactor
    sees_images: Callable[[], bool]
    kind: PatchKind = "fix"
    checks: ChecksConfig | None = None
    progress: Progress = ignore
    max_timeout: float = 0
    instructions: Instructions | None = None
    output_kept: int = 1
    base: Environment | None = None

    def __post_init__(self) -> None:
        self._old_commits = OldCommits(self.workspace, self.gate)
        self._old_secrets = OldSecrets(self.workspace.snapshot, self.gate)

    def time_limit(self, asked: float | None) -> float:
        """Return the seconds that a command gets if its call `asked` for that many, as `Reply.timeout` records."""
        return min(asked, max(self.timeout, self.max_timeout)) if asked else self.timeout

    async def call(self, call: ToolCall) -> Reply:
        began = time.monotonic()
        self._old_secrets.note(own_words(call))
        try:
            result = self._with_instructions(await self._perform(call))
        except ToolError as error:
            result = _Result(f"Error: {error}")
        result.notes += self._old_commits.notes()
        return self._reply(call, result, time.monotonic() - began)

    def abandon(self, call: ToolCall) -> Reply:
        """Answer a call that an interruption kept from running."""
        return self._reply(call, _Result("Error: The run was interrupted, and this call had no effect."), 0)

    def _reply(self, call: ToolCall, result: _Result, seconds: float) -> Reply:
        fields, files = result.fields, {}
        if review := result.review:
            files = {change.path: change.after for change in review.changes}
            records = to_records(
                review.changes, review.roles, self.gate.tracker, () if fields.get("undone") else review.rewritten
            )
            fields |= {"citations": review.citations, "findings": review.findings, "changes": records}
        start, output = self._clean(f"[{self.gate.next_id}] {result.heading}"), self._clean(result.output)
        reply = Reply(
            id=self.gate.next_id,
            call_id=call.id,
            tool=call.name,
            text=start + output + self._clean("".join(f"\n\n{note}" for note in result.notes)),
            output=(len(start), len(start) + len(output)),
            seconds=seconds,
            **fields,
        )
        self.gate.record(reply, files, own_words(call))
        objections = [finding.code for finding in reply.findings]
        _log.debug(
            "%s: %s took %.2f s, changed %d files, %s",
            reply.id,
            call.name,
            seconds,
            len(files),
            objections or "accepted",
        )
        return reply

    async def _perform(self, call: ToolCall) -> _Result:
        action = self._parse(call)
        if isinstance(action, Bash):
            return await self._bash(action)
        if isinstance(action, View):
            return await self._view(action)
        if isinstance(action, Edit):
            return await self._edit(action)
        self._old_commits.check_submit()
        examiner = Examiner(self.base or self.workspace.environment, self.checks, self._clean, self.progress)
        fields = await submit(action, self.gate, examiner, self.kind, self.time_limit)
        return _Result(fields.pop("text"), fields=fields)

    async def _bash(self, action: Bash) -> _Result:
        outcome, notes = await self._run(action.command, self.time_limit(action.timeout))
        typed = shell_text.typed_files(action.command)
        tracker = self.gate.tracker
        changes = await self.workspace.changes(lambda path: posixpath.basename(path) in typed, tracker.in_patch)
        fields = {"command": action.command, "exit_code": outcome.exit_code, "timeout": action.timeout}
        result = _Result(
            output=f"{self._status(outcome, action)}\n{outcome.output}".rstrip(), notes=notes, fields=fields
        )
        review = self._review(changes, action, command=action.command)
        if self._refuses(review):
            await self.workspace.undo(c for c in changes if c.before != c.after)
            return _refusal(review, _UNDONE, fields)
        if loss := loss_in(review, tracker, self._clean) or self._corruption(review, action.command):
            await self.workspace.undo(c for c in changes if c.before != c.after)
            result.notes.append(f"{loss} {_UNDONE}")
            return result
        result.review = review
        result.notes += [*describe_changes(review, tracker), *self._diff(review)]
        return result

    async def _run(self, command: str, timeout: float) -> tuple[CommandResult, list[str]]:
        """Run a command, and return it with notes. Output that does not fit the reply is saved in the sandbox."""
        most = self.max_output * self.output_kept
        outcome = await self.workspace.run(
            command, timeout=timeout, max_output=max(most, shell_replies.SAVED_OUTPUT_BYTES)
        )
        whole, notes = shell_replies.without_missing_tool(outcome.output, self.offered)
        if missing := shorten(whole, self.max_output).missing:
            path = shell_replies.saved_output_path(self.gate.next_id)
            try:
                await self.workspace.write({path: File(whole.encode())})
                notes.insert(0, shell_replies.cut_note(whole, missing, self.max_output, path))
            except (FileOperationError, DiskFullError):
                notes.insert(0, _NOT_SAVED)
        if outcome.limit == "time" and timeout < self.max_timeout:
            notes.append(f"If it only needs longer, ask for up to {self.max_timeout:g} s with `timeout`.")
        return replace(outcome, output=shorten(whole, most).text), notes

    async def _view(self, action: View) -> _Result:
        opened = await self._open(action.path)
        path = relative(opened.path)
        if opened.kind == "missing":
            raise ToolError(f"There is no readable file {action.path}.{self._suggest(path)}")
        if opened.kind == "folder":
            listing = opened.data.decode(errors="replace")
            cut = ["The list is cut short. Use `bash` to search it."] if len(listing) > self.max_output else []
            return _Result(f"{opened.path} is a folder:\n", listing[: self.max_output].rstrip(), cut)
        if is_image(opened.data):
            return await self._view_image(path, opened.data)
        start, end, place = action.start, action.end, None
        if action.column and action.column > 1:
            start = max(start or 1, 1)
            end, place = end or start, (start, action.column)
        heading, lines = self._lines(opened.data, start, end, self.max_output, place)
        return _Result(f"{path}, {heading}\n", lines, fields={"path": path})

    async def _view_image(self, path: str, data: bytes) -> _Result:
        if not self.sees_images():
            said = f"{path} is an image. It was left out, because this model cannot be shown images."
            return _Result(said, fields={"path": path, "image_left_out": True})
        try:
            image = await asyncio.to_thread(load_image, data, encodable(path))
        except InputError as error:
            raise ToolError(str(error)) from None
        scaled = " (scaled down from {} by {})".format(*image.scaled_from) if image.scaled_from else ""
        return _Result(f"{path}, {image.width} by {image.height} pixels{scaled}", fields={"path": path, "image": image})

    async def _edit(self, action: Edit) -> _Result:
        opened = await self._open(action.path)
        path = relative(opened.path)
        self._old_commits.check_edit(path)
        if opened.kind == "folder" or (path.startswith("/") and not path.startswith("/tmp/")):
            raise ToolError(f"{opened.path} is not a file in /testbed or /tmp, so it cannot be edited.")
        if action.old and opened.kind == "missing":
            raise ToolError(f"There is no file {action.path}. An empty `old` creates one.{self._suggest(path)}")
        if not action.old and opened.data and self.gate.tracker.current(path).role == "patch":
            raise ToolError(f"{path} exists, and an empty `old` only creates files. Give the text to replace.")
        edited = self._edited(opened.data, action)
        after = File(edited.data, EXECUTABLE if opened.kind == "executable" else REGULAR)
        changes = [Change(path, self.workspace.file(path), after)]
        review = self._review(changes, action, edited_lines=edited.old_lines or None)
        if self._refuses(review):
            return _refusal(review, "The file was not changed.", {})
        if loss := loss_in(review, self.gate.tracker, self._clean):
            raise ToolError(f"{loss} The file was not changed.")
        try:
            await self.workspace.write({path: after})
        except FileOperationError as error:
            raise ToolError(str(error)) from None
        result = _Result(
            f"Created {path}.", notes=describe_changes(review, self.gate.tracker, edited=path), review=review
        )
        result.fields["path"] = path
        if action.old:
            result.heading = (
                f"Edited {path}." if edited.matches == 1 else f"Edited {path} in {edited.matches:,} places."
            )
        if action.old and edited.data and self._shows_edited(edited.data):
            first, last = edited.new_lines.start + 1, edited.new_lines.stop
            most = self.max_output // 4
            is_far = edited.column > min(text_files.LONGEST_LINE_SHOWN, most // 2) - _EDIT_CONTEXT_COLUMNS
            place = (
                (first, edited.column + 1 - _EDIT_CONTEXT_COLUMNS)
                if is_far and edited.column > _EDIT_CONTEXT_COLUMNS
                else None
            )
            heading, result.output = self._lines(
                edited.data, first - _EDIT_CONTEXT_LINES, last + _EDIT_CONTEXT_LINES, most, place
            )
            result.heading += f" It now has, at {heading}:\n"
        return result

    def _with_instructions(self, result: _Result) -> _Result:
        """Add the instructions of the sub-folders that the call is the first to work in."""
        if not self.instructions:
            return result
        fields, changes = result.fields, result.review.changes if result.review else []
        paths = [fields.get("path", ""), *(change.path for change in changes)]
        paths += paths_named_in(fields.get("command", ""))
        if found := self.instructions.nested_over(paths):
            shown = self.gate.instructions_shown()
            if new := [path for path in found if path not in shown][:_INSTRUCTIONS_AT_ONCE]:
                fields["instructions"] = new
                result.notes += [self.instructions.quoted(path, share=2 * len(new)) for path in new]
        return result

    # The release that wrote format 1 did these otherwise. `verify` overrides them to replay its runs.

    def _parse(self, call: ToolCall) -> Action:
        return parse_action(call, self.offered)

    def _judge(self, proposal: Proposal) -> Review:
        return self.gate.review(proposal)

    def _diff(self, review: Review) -> list[str]:
        return shell_replies.brief_diff(review, self.gate.tracker, self.max_output, self._clean)

    def _corruption(self, review: Review, command: str) -> str | None:
        return corruption_in(review, command)

    def _lines(
        self, data: bytes, start: int | None, end: int | None, max_chars: int, place: tuple[int, int] | None
    ) -> tuple[str, str]:
        return text_files.numbered_lines(data, start, end, max_chars, place)

    def _shows_edited(self, data: bytes) -> bool:
        return text_files.is_text(data)

    def _edited(self, data: bytes, action: Edit) -> Replaced:
        if action.old:
            return text_files.replace(data, action.old, action.new, everywhere=action.replace_all)
        return Replaced(text_files.new_file(action.new), range(0), range(0))

    async def _open(self, path: str) -> Opened:
        opened = await self.workspace.open(path, text_files.MAX_FILE_BYTES)
        if opened.kind == "large":
            raise ToolError(f"{path} is over {text_files.MAX_FILE_BYTES >> 20} MB. Use `bash` on it.")
        return opened

    def _refuses(self, review: Review) -> bool:
        return bool(review.findings) and self.gate.mode == "enforce"

    def _review(
        self, changes: list[Change], action: Bash | Edit, command: str | None = None, edited_lines: range | None = None
    ) -> Review:
        ignored = frozenset(change.path for change in changes if self.workspace.ignores(change.path))
        citations = [] if self.workspace.old_commit else action.citations  # What is made there stays scratch.
        return self._judge(Proposal(changes, citations, ignored, command, edited_lines, self.sees_images()))

    def _clean(self, text: str) -> str:
        return self._old_secrets.hide(self.redactor.for_model(encodable(text)))

    def _status(self, outcome: CommandResult, action: Bash) -> str:
        if outcome.limit == "time":
            return (
                f"timed out: killed at the time limit of {self.time_limit(action.timeout):g} s, with this output so far"
            )
        if outcome.limit:
            return f"killed at the sandbox's limit on {outcome.limit}"
        if outcome.exit_code == 137:
            return "exit code 137 (killed, perhaps for its memory use)"
        return f"exit code {outcome.exit_code}"

    def _suggest(self, path: str) -> str:
        name = "/" + posixpath.basename(path)
        alike = [known for known in self.workspace.snapshot.paths if f"/{known}".endswith(name)]
        return f" Did you mean {' or '.join(alike[:3])}?" if alike else ""


def _refusal(review: Review, consequence: str, fields: dict[str, Any]) -> _Result:
    first, *others = review.findings
    notes = [*(f"Also ({finding.code}): {finding.message}" for finding in others[:5]), consequence]
    return _Result(f"Refused ({first.code}): {first.message}", "", notes, review, fields | {"undone": True})
