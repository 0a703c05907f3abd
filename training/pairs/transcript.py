"""A run as plain lines, alike for every harness, without its prompt and with its edits masked."""

import re
from typing import Literal, NamedTuple

from ctxagent.evals.importing.record import Action, LoggedRun
from ctxagent.store.secrets import redact_secrets
from ctxagent.store.text import printable
from ctxagent.training.pairs.edits import Edits
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.masking import ISSUE_MASKED, PATCH_MASKED

Kind = Literal["prose", "command", "output"]

_WRAPPING = re.compile(
    r"\A(?:\[o\d+\] (?:exit code 0\b)?|OBSERVATION:|<returncode>0</returncode>)"
    r"|<warning>\s*The output of your last command was too long[^<]*</warning>|</?output(?:_head|_tail)?>"
)
_PROMPT = re.compile(r"\(Open file: .*\)\s+\(Current directory: .*\)\s+bash-\$\s*\Z")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DIFF = re.compile(r"(?m)^(?:diff --git |--- \S.*\n\+\+\+ |@@ -\d|\d+(?:,\d+)?[acd]\d+(?:,\d+)?\n[<>] )")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[a-z`)][.!?]) +(?=[A-Z`])")
_RETELLS_THE_ISSUE = re.compile(
    r"\b(?:issue|pr|description|report|reporter|user|ticket|problem|bug) (?:\w+ )?"
    r"(?:says|states|mentions|describes|reports|suggests|asks|claims|wants|is (?:that|about|related))\b"
    r"|according to the"
)
_PLANS_THE_FIX = re.compile(
    r"\b(?:fix(?:es|ing)?|solution|patch)\b|\b(?:should|must) (?:\w+ )?(?:be|use|return|check|call|handle|raise)\b"
    r"|\b(?:i|we|let)(?:'ll|'s| \w+){0,3} (?:modify|change|replace|add|remove|update|insert|move|wrap|implement)\b"
)
_ENDINGS = ("submit", "finish", "mark_task_complete")


class Passage(NamedTuple):
    kind: Kind
    lines: list[str]


class Transcript(NamedTuple):
    """`coined` are the names that the fix brings in, which the run had not seen before its first edit."""

    passages: list[Passage]
    coined: list[str]


def transcribe(run: LoggedRun, fix: Fix, *, prose: bool = True) -> Transcript:
    """From the first edit on, the model's prose is left out: it retells the patch in words that no rule can match."""
    edits = Edits(fix)
    parts: list[tuple[Kind, str]] = []
    seen: list[str] = []
    for step in run.steps:
        actions = [action for action in step.actions if not _ends_the_run(action)]
        start = len(parts)
        for action in actions:
            if edits.take(action):
                parts.append(("command", f"$ {PATCH_MASKED}"))
            else:
                parts += [("command", f"$ {_command(action)}"), ("output", edits.hidden_in(_output(action), action))]
                seen += [] if edits.have_begun else [parts[-1][1]]
        if prose and actions and not edits.have_begun:
            parts.insert(start, ("prose", _prose(step.text)))
    # One pass over all the text is several times faster than one for each part.
    texts = redact_secrets("\0".join(printable(text) for _, text in parts)).split("\0")
    if len(texts) != len(parts):  # A private key ran from one part into the next.
        texts = [redact_secrets(printable(text)) for _, text in parts]
    passages = [
        Passage(kind, [kept for line in text.split("\n") if (kept := line.rstrip())])
        for (kind, _), text in zip(parts, texts, strict=True)
    ]
    return Transcript([passage for passage in passages if passage.lines], _coined(fix, "\n".join(seen)))


def _ends_the_run(action: Action) -> bool:
    command = str(action.arguments.get("command", ""))
    return action.tool in (*_ENDINGS, "think", "") or command in _ENDINGS or "SUBMIT_FINAL_OUTPUT" in command


def _prose(text: str) -> str:
    """A sentence to a line, so that one can go and the next stay. Code in prose quotes the issue or drafts the fix."""
    text = text.rpartition("</think>")[2].strip().removeprefix("THOUGHT:").strip()
    return "\n".join(map(_sentence, _SENTENCE_END.sub("\n", _FENCED.sub("", text)).split("\n")))


def _sentence(text: str) -> str:
    """What the model says in its own words is told by how the sentence is built."""
    lowered = text.lower()
    if _RETELLS_THE_ISSUE.search(lowered):
        return ISSUE_MASKED
    return PATCH_MASKED if _PLANS_THE_FIX.search(lowered) else text


def _command(action: Action) -> str:
    """Citations are left out, as they quote the issue and the lines to be changed."""
    given = {name: value for name, value in action.arguments.items() if name not in ("evidence", "security_risk")}
    if action.tool in ("bash", "execute_bash", "terminal", "run", "bash_command"):
        return str(given.get("command") or given.get("keystrokes") or "").strip()
    verb = given.pop("command", action.tool)
    return " ".join(str(value) for value in (verb, *given.values()) if value is not None)


def _output(action: Action) -> str:
    text = _WRAPPING.sub("", action.output or "").replace("\r\n", "\n")
    text = _COLOUR.sub("", _PROMPT.sub("", text)).replace("\r", "\n")
    text = text.replace("<returncode>", "exit code ").replace("</returncode>", "")
    may_be_diff = "@@ " in text or "diff" in action.typed
    return text[: diff.start()] + PATCH_MASKED if may_be_diff and (diff := _DIFF.search(text)) else text


def _coined(fix: Fix, seen: str) -> list[str]:
    """Only compound names count. A plain word in a new comment is no mark of the fix."""
    known = "\n".join([seen, *fix.lines("- ")])
    names = set(re.findall(r"\w{8,}", "\n".join(fix.lines("+"))))
    return sorted(name for name in names if re.search(r"[a-z](_[a-z]|[A-Z])", name) and name not in known)
