"""Carrying out tool calls in a workspace, behind the gate."""

import asyncio
import logging
import posixpath
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ctxagent.agent.gate.change_records import to_records
from ctxagent.agent.gate.gate import Gate, Review
from ctxagent.agent.gate.roles import Proposal
from ctxagent.agent.tools import text_files
from ctxagent.agent.tools.arguments import Bash, Edit, ToolError, View, own_words, parse_action
from ctxagent.agent.tools.changes import describe_changes, loss_in
from ctxagent.agent.tools.old_commits import OldCommits
from ctxagent.agent.tools.old_secrets import OldSecrets
from ctxagent.agent.tools.submit import submit
from ctxagent.agent.tools.text_files import replace_once
from ctxagent.common import shell_text
from ctxagent.common.errors import InputError
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable
from ctxagent.sandbox.files import EXECUTABLE, REGULAR, Change, File, relative
from ctxagent.sandbox.shell import FileOperationError
from ctxagent.sandbox.workspace import CommandResult, Opened, Workspace
from ctxagent.store.images import is_image, load_image
from ctxagent.store.trajectory import Reply, ToolCall

_EDIT_CONTEXT_LINES = 3
_log = logging.getLogger(__name__)

_UNDONE = "Everything that this call wrote was undone."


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

    `sees_images` is asked each time, because a server may refuse images only once it is sent one.
    """

    workspace: Workspace
    gate: Gate
    offered: list[str]
    timeout: float
    max_output: int
    redactor: Redactor
    sees_images: Callable[[], bool]
    max_timeout: float = 0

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
            result = await self._perform(call)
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
            records = to_records(review.changes, review.roles, self.gate.tracker)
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
        action = parse_action(call, self.offered)
        if isinstance(action, Bash):
            return await self._bash(action)
        if isinstance(action, View):
            return await self._view(action)
        if isinstance(action, Edit):
            return await self._edit(action)
        self._old_commits.check_submit()
        fields = await submit(action, self.gate, self.workspace.environment, self.timeout, self._clean)
        return _Result(fields.pop("text"), fields=fields)

    async def _bash(self, action: Bash) -> _Result:
        outcome = await self.workspace.run(
            action.command, timeout=self.time_limit(action.timeout), max_output=self.max_output
        )
        typed = shell_text.typed_files(action.command)
        tracker = self.gate.tracker
        changes = await self.workspace.changes(lambda path: posixpath.basename(path) in typed, tracker.in_patch)
        fields = {"command": action.command, "exit_code": outcome.exit_code, "timeout": action.timeout}
        result = _Result(output=f"{self._status(outcome)}\n{outcome.output}".rstrip(), fields=fields)
        review = self._review(changes, action, command=action.command)
        if self._refuses(review):
            await self.workspace.undo(c for c in changes if c.before != c.after)
            return _refusal(review, _UNDONE, fields)
        if loss := loss_in(review, tracker, self._clean):
            await self.workspace.undo(c for c in changes if c.before != c.after)
            result.notes.append(f"{loss} {_UNDONE}")
            return result
        result.review = review
        result.notes += describe_changes(review, tracker)
        return result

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
        heading, lines = text_files.numbered_lines(opened.data, action.start, action.end, self.max_output)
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
        if action.old:
            if opened.kind == "missing":
                raise ToolError(f"There is no file {action.path}. An empty `old` creates one.{self._suggest(path)}")
            data, old_lines, new_lines = replace_once(opened.data, action.old, action.new)
        elif opened.data and self.gate.tracker.current(path).role == "patch":
            raise ToolError(f"{path} exists, and an empty `old` only creates files. Give the text to replace.")
        else:
            data, old_lines, new_lines = action.new.encode(), None, range(0)
        after = File(data, EXECUTABLE if opened.kind == "executable" else REGULAR)
        changes = [Change(path, self.workspace.file(path), after)]
        review = self._review(changes, action, edited_lines=old_lines)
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
        if old_lines:
            result.heading = f"Edited {path}."
        if old_lines and data and after.is_text:
            first, last = new_lines.start + 1 - _EDIT_CONTEXT_LINES, new_lines.stop + _EDIT_CONTEXT_LINES
            heading, result.output = text_files.numbered_lines(data, first, last, self.max_output // 4)
            result.heading += f" It now has, at {heading}:\n"
        return result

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
        return self.gate.review(Proposal(changes, citations, ignored, command, edited_lines, self.sees_images()))

    def _clean(self, text: str) -> str:
        return self._old_secrets.hide(self.redactor.for_model(encodable(text)))

    def _status(self, outcome: CommandResult) -> str:
        if outcome.limit == "time":
            return f"timed out: killed at the time limit of {self.timeout:g} s, with this output so far"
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
