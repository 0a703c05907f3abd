"""A run as the judge reads it: every step in full, then the patch."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ctxagent.agent.judge.passages import Passage, Text
from ctxagent.models.chat import arguments_of
from ctxagent.store.trajectory import Step
from ctxagent.store.trajectory_file import Trajectory

_BLOB_HASHES = re.compile(r"(?m)^index [0-9a-f]+\.\.[0-9a-f]+.*\n")


class JudgedRun(NamedTuple):
    trajectory: Trajectory
    patch: bytes | str


def run_text(trajectory: Trajectory, patch: bytes | str) -> Text:
    """Write a run as passages. The cited replies, the proof (or else the last command) and its outcome are critical."""
    replies, end = [reply for step in trajectory.steps for reply in step.replies], trajectory.end
    needed = {citation.source for hunk in (end.evidence if end else []) for citation in hunk.citations}
    proofs = [end.proof.source] if end and end.proof else [reply.id for reply in replies if reply.tool == "bash"]
    needed.update(proofs[-1:], [reply.id for reply in replies if reply.tool == "submit"][-1:])
    return with_patch((passage for step in trajectory.steps for passage in _passages(step, needed)), patch)


def with_patch(steps: Iterable[Passage], patch: bytes | str) -> Text:
    diff = _BLOB_HASHES.sub("", patch.decode(errors="replace") if isinstance(patch, bytes) else patch)
    return [*steps, Passage(f"The patch:\n{diff}" if diff.strip() else "There is no patch.\n", critical=True)]


def remark(speaker: str, text: str) -> list[Passage]:
    return [Passage(f"{speaker}: {text.strip()}\n\n")] if text.strip() else []


def call_passage(tool: str, arguments: Mapping[str, Any], output: str, *, critical: bool) -> Passage:
    given = dict(arguments)
    command = f" {given.pop('command')}" if "command" in given else ""
    rest = f" {json.dumps(given, ensure_ascii=False)}" if given else ""
    return Passage(f"> {tool}{command}{rest}\n{output.rstrip()}\n\n", critical)


def _passages(step: Step, needed: set[str]) -> list[Passage]:
    turn = step.turn
    passages = remark("Agent", turn.text.partition("<action>")[0] if turn.form == "text" and turn.calls else turn.text)
    for call, reply in zip(turn.calls, step.replies, strict=False):
        arguments = arguments_of(call) or {"command": call.arguments}
        passages.append(call_passage(call.name, arguments, reply.text, critical=reply.id in needed))
    return passages + remark("Harness", step.note or "")
