"""A run as plain lines, alike for every harness, without its prompt and with its edits masked."""

import posixpath
import re
from typing import Literal, NamedTuple

from ctxagent.evals.importing.record import Action, LoggedRun
from ctxagent.evals.importing.secrets import redact_secrets
from ctxagent.store.text import printable
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.masking import PATCH_MASKED, squeezed

Kind = Literal["prose", "command", "output"]

# An added line of this many characters is in a command only because the command writes it.
_TELLING_LINE = 24

_WRAPPING = re.compile(
    r"\A(?:\[o\d+\] (?:exit code 0\b)?|OBSERVATION:|<returncode>0</returncode>)"
    r"|<warning>\s*The output of your last command was too long[^<]*</warning>|</?output(?:_head|_tail)?>"
)
_PROMPT = re.compile(r"\(Open file: .*\)\s+\(Current directory: .*\)\s+bash-\$\s*\Z")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DIFF = re.compile(r"(?m)^(?:diff --git |--- \S.*\n\+\+\+ |@@ -\d|\d+(?:,\d+)?[acd]\d+(?:,\d+)?\n[<>] )")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[a-z`)][.!?]) +(?=[A-Z`])")
_EDITOR_WRITES = ("create", "str_replace", "insert", "undo_edit")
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
    edits = _Edits(fix)
    parts: list[tuple[Kind, str]] = []
    seen: list[str] = []
    has_edited = False
    for step in run.steps:
        actions = [(action, edits.include(action)) for action in step.actions if not _ends_the_run(action)]
        has_edited = has_edited or any(is_edit for _, is_edit in actions)
        if prose and actions and not has_edited:
            parts.append(("prose", _prose(step.text)))
        for action, is_edit in actions:
            if is_edit:
                parts.append(("command", f"$ {PATCH_MASKED}"))
            else:
                parts += [("command", f"$ {_command(action)}"), ("output", _output(action))]
                seen += [] if has_edited else [parts[-1][1]]
    # One pass over all the text is several times faster than one for each part.
    texts = redact_secrets("\0".join(printable(text) for _, text in parts)).split("\0")
    if len(texts) != len(parts):  # A private key ran from one part into the next.
        texts = [redact_secrets(printable(text)) for _, text in parts]
    passages = [
        Passage(kind, [kept for line in text.split("\n") if (kept := line.rstrip())])
        for (kind, _), text in zip(parts, texts, strict=True)
    ]
    return Transcript([passage for passage in passages if passage.lines], _coined(fix, "\n".join(seen)))


class _Edits:
    """Tells the calls that write the fix, or an earlier try at it."""

    def __init__(self, fix: Fix) -> None:
        self._names = [posixpath.basename(path) for path in fix.paths]
        target = rf"""["']?\S*?(?:{"|".join(map(re.escape, self._names))})(?![\w.])"""
        self._writes = re.compile(
            rf"\b(?:sed|perl|awk)\b[^|;&\n]{{0,80}}? (?:-[a-zA-Z]*i|--in-place)|(?:>|\btee (?:-a )?) ?{target}"
            rf"""|\b(?:mv|cp) \S+ {target}|\.write(?:lines|_text|_bytes)?\(|\bopen\([^\n]{{0,200}}["'][wa]\+?["']"""
            r"|\bfileinput\b|writeFile|^@@ |\*\*\* Update File|\b(?:ed|ex) -s",
            re.MULTILINE,
        )
        old = set(fix.lines("- "))
        added = [line for line in fix.lines("+") if line not in old and not line.startswith(("import ", "from "))]
        self._telling = [short for line in added if len(short := squeezed(line)) >= _TELLING_LINE]

    def include(self, action: Action) -> bool:
        typed = action.typed
        verb = str(action.arguments.get("command", "")).split(None, 2)[:2]
        names_file = any(name in typed for name in self._names)
        if action.edits or "git apply" in typed or re.search(r"patch (?:-p|<)", typed):
            return True
        if verb[:1] in (["edit"], ["insert"]) or action.tool in ("edit", "insert", "write"):
            # SWE-agent's editor works on the open file, which only its reply names.
            names_file = names_file or any(name in (action.output or "") for name in self._names)
            return names_file or self._holds_the_fix(typed)
        if names_file and (any(word in _EDITOR_WRITES for word in verb) or self._writes.search(typed)):
            return True
        return self._holds_the_fix(typed)

    def _holds_the_fix(self, typed: str) -> bool:
        text = squeezed(typed)
        return any(line in text for line in self._telling)


def _ends_the_run(action: Action) -> bool:
    command = str(action.arguments.get("command", ""))
    return action.tool in (*_ENDINGS, "think", "") or command in _ENDINGS or "SUBMIT_FINAL_OUTPUT" in command


def _prose(text: str) -> str:
    """A sentence to a line, so that one can go and the next stay. Code in prose is a quotation, or a draft of the fix."""
    text = text.rpartition("</think>")[2].strip().removeprefix("THOUGHT:").strip()
    return _SENTENCE_END.sub("\n", _FENCED.sub("", text))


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
