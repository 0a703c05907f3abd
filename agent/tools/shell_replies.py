"""What a `bash` reply says beside the output: how to read what was cut, the diff, and which tool was meant."""

import re
from collections.abc import Callable, Collection

from ctxagent.agent.gate.gate import Review
from ctxagent.agent.gate.line_parts import common_length
from ctxagent.agent.gate.tracker import FileTracker, readable_texts
from ctxagent.common.text import REDACTED, counted, printable, shortened
from ctxagent.sandbox.files import Change
from ctxagent.sandbox.line_diff import hunks

SAVED_OUTPUT_BYTES = 2 << 20
"""How much of a long output is kept for the model to read."""

CUT_NOTE = re.compile(
    r"\n\nA reply holds at most [\d,]+ characters, so it lacks (?:lines \d+-\d+|part of line \d+) of [\d,]+\. "
    r"The output is in (/tmp/output-o\d+\.txt): use `grep`, or read on with "
    r"`(?:sed -n '\d+,\d+p' \1|sed -n '\d+p' \1 \| cut -c \d+-\d+)`\."
)

_DIFF_LINES, _DIFF_CHARS, _DIFF_WIDTH = 30, 1500, 160
_EDITORS = "apply_patch|applypatch|apply-patch|str_replace_editor|str_replace_based_edit_tool|str_replace|edit"
_NO_SUCH_COMMAND = re.compile(rf"(?m)^bash: (?:line \d+: )?({_EDITORS}|view|submit): command not found$\n?")


def saved_output_path(reply_id: str) -> str:
    return f"/tmp/output-{reply_id}.txt"


def cut_note(output: str, missing: range, limit: int, path: str) -> str:
    """Say which lines of `output` the reply lacks, and give a command that shows as much of them as fits."""
    lines = output.removesuffix("\n").split("\n")
    last, room = missing.start - 1, limit
    while last < min(missing.stop - 1, len(lines)) and (room := room - len(lines[last].encode()) - 1) >= 0:
        last += 1
    if last >= missing.start:
        command = f"sed -n '{missing.start},{last}p' {path}"
    else:
        shown = max(0, limit // 2 - sum(len(line.encode()) + 1 for line in lines[:last]))
        command = f"sed -n '{missing.start}p' {path} | cut -c {shown + 1}-{shown + limit - 10}"
    which = f"lines {missing.start}-{missing.stop - 1}" if len(missing) > 1 else f"part of line {missing.start}"
    return (
        f"A reply holds at most {limit:,} characters, so it lacks {which} of {len(lines):,}. "
        f"The output is in {path}: use `grep`, or read on with `{command}`."
    )


def without_missing_tool(output: str, offered: Collection[str]) -> tuple[str, list[str]]:
    """Replace the shell's complaint about a tool that was typed as a command with a note on what to use."""
    if not (found := _NO_SUCH_COMMAND.search(output)):
        return output, []
    name = found[1]
    if name in offered:
        note = f"`{name}` is a tool, and not a command. Call it as you called `bash`."
    elif name == "view":
        note = "There is no `view` here. Use `sed -n` or `cat`."
    elif "edit" in offered:
        note = (
            f"There is no `{name}` here, and it changed nothing. Call the `edit` tool for each hunk: `old` is the text "
            "to replace, and `new` takes its place. An empty `old` creates a file. `git apply` takes a unified diff."
        )
    else:
        note = f"There is no `{name}` here, and it changed nothing. Use `git apply` with a unified diff, or a script."
    return _NO_SUCH_COMMAND.sub("", output), [note]


def brief_diff(review: Review, tracker: FileTracker, limit: int, hide: Callable[[str], str]) -> list[str]:
    """Write a note with the first changed lines of the patch's files. New, deleted and moved files have none.

    A note is never citable, so the model's own words do not come back as evidence.
    """
    edited = [c for c in review.changes if c.before and c.after and c.path in review.roles.in_patch]
    edited = [change for change in edited if tracker.in_patch(change.path)]
    shown: list[str] = []
    room = min(_DIFF_CHARS, limit // 4)
    for count, change in enumerate(edited):
        for line in _diff_lines(change, hide):
            if (room := room - len(line)) < 0 or len(shown) == _DIFF_LINES:
                left = counted(len(edited) - count, "file")
                return ["\n".join([*shown, f"(The diff goes on, in {left}. `git diff` shows it.)"])]
            shown.append(line)
    return ["\n".join(shown)] if shown else []


def _diff_lines(change: Change, hide: Callable[[str], str]) -> list[str]:
    old, new = readable_texts(change.before), readable_texts(change.after)
    lines = []
    for hunk in hunks(old, new)[:_DIFF_LINES]:
        lines.append(f"@@ {printable(change.path)}:{hunk.new.start + 1} @@")
        removed, added = (_hidden(side, part, hide) for side, part in ((old, hunk.old), (new, hunk.new)))
        starts = [common_length(*pair) for pair in zip(removed, added, strict=False)]
        for sign, side in (("-", removed), ("+", added)):
            lines += [sign + _around(line, starts[at] if at < len(starts) else 0) for at, line in enumerate(side)]
    return lines


def _hidden(lines: list[str], part: range, hide: Callable[[str], str]) -> list[str]:
    """Hide secrets before a line is shortened. A line of a private key is known only by the lines around it."""
    if not part:
        return []
    chosen = lines[part.start : min(part.stop, part.start + _DIFF_LINES)]
    around = "\n".join(lines[max(0, part.start - 100) : part.start + 100 + _DIFF_LINES])
    whole = hide(around) if "-----BEGIN" in around else around
    return [printable(hide(line if line in whole else REDACTED).rstrip("\r")) for line in chosen]


def _around(line: str, offset: int) -> str:
    """Shorten a line to the part in which it begins to differ."""
    if len(line) <= _DIFF_WIDTH:
        return line
    start = max(0, offset - _DIFF_WIDTH // 3)
    return ("…" if start else "") + shortened(line[start:], _DIFF_WIDTH)
