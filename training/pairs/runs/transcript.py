"""A run as plain lines, alike for every harness, without its prompt and with its edits masked."""

import posixpath
import re
from typing import Literal, NamedTuple

from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.common.text import printable
from ctxagent.evals.importing.record import Action, LoggedRun
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.masking import ISSUE_MASKED, PATCH_MASKED, SHORTEST_PATCH_LINE, code_in, squeezed

# A new line of this many characters is in a command only because the command writes it.
_TELLING_LINE = 24

_WRITES = re.compile(
    r"\b(?:sed|perl|awk)\b[^|;&\n]{0,80}? (?:-[a-zA-Z]*i|--in-place)|\b(?:ed|ex) -s|\bfileinput\b|writeFile"
    r"""|\.write(?:lines|_text|_bytes)?\(|\bopen\([^\n]{0,200}["'][wa]\+?["']|\n@@ |\*\*\* Update File"""
)
_WRITTEN_TO = re.compile(r"(?:>|\btee (?:-a )?|\b(?:mv|cp) (?:-\w+ )?\S+ ) ?(\S+)")
_APPLIES_A_PATCH = re.compile(r"git apply|patch (?:-p|<)")
_RUNS_CODE = re.compile(r"\b(?:python[\d.]*|pytest|tox|make|npm|node|cargo|go)\s")
_EDITOR_VERBS = {"create", "str_replace", "insert", "undo_edit"}

Kind = Literal["prose", "command", "output"]

_WRAPPING = re.compile(
    r"\A(?:\[o\d+\] (?:exit code 0\b)?|OBSERVATION:|<returncode>0</returncode>)"
    r"|<warning>\s*The output of your last command was too long[^<]*</warning>|</?output(?:_head|_tail)?>"
    r"|(?m:^(?:Chunk ID|Wall time|Original token count|Process Group PGID): .*)|</?untrusted_context>"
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
_SHELLS = {"bash", "execute_bash", "terminal", "run", "bash_command"}
_SHELLS |= {"Bash", "exec_command", "shell", "shell_command", "run_shell_command"}
_ENDINGS = ("submit", "finish", "mark_task_complete")


class Edits:
    """Follows which calls write the fix or an earlier try at it, and where later output shows them.

    Give it the run's calls in their order.
    """

    def __init__(self, fix: Fix) -> None:
        self._names = {posixpath.basename(path) for path in fix.paths}
        new = [squeezed(line) for line in fix.new_lines() if not line.startswith(("import ", "from "))]
        self._telling = [line for line in new if len(line) >= _TELLING_LINE]
        self._site = {code for line in fix.lines("+- ") if len(code := squeezed(line)) >= SHORTEST_PATCH_LINE}
        self._edited: set[str] = set()
        self._written = ""
        self._seen: list[str] = []

    @property
    def have_begun(self) -> bool:
        return bool(self._edited)

    def take(self, action: Action) -> bool:
        """Whether this call is an edit."""
        typed = action.typed
        named = {name for name in self._names if name in typed}
        if not self._is_edit(action, typed, named):
            return False
        self._edited |= named or self._names
        self._written += squeezed(typed)
        return True

    def hidden_in(self, output: str, action: Action) -> str:
        """Mask what `output` shows of the edits.

        A view of the edited place goes whole: what is left between masks would still show the patch's shape.
        """
        if not self._edited:
            self._seen.append(output)
            return output
        lines, typed = output.split("\n"), action.typed
        codes = [code_in(line) for line in lines]
        written = {code for code in codes if len(code) >= SHORTEST_PATCH_LINE and code in self._written}
        is_view = any(name in typed for name in self._edited) and not _RUNS_CODE.search(typed)
        if is_view and (written or not self._site.isdisjoint(codes)):
            return PATCH_MASKED
        if written:
            self._seen = [squeezed("\n".join(self._seen))]
            written = {code for code in written if code not in self._seen[0]}
        return "\n".join(PATCH_MASKED if code in written else line for line, code in zip(lines, codes, strict=True))

    def _is_edit(self, action: Action, typed: str, named: set[str]) -> bool:
        if action.edits or _APPLIES_A_PATCH.search(typed):
            return True
        words = [action.tool, *str(action.arguments.get("command", "")).split(None, 2)[:2]]
        if {"edit", "insert", "write"}.intersection(words[:2]):
            # SWE-agent's editor works on the open file, which only its reply names.
            if named or any(name in (action.output or "") for name in self._names):
                return True
        elif named:
            targets = {posixpath.basename(path.strip("\"';")) for path in _WRITTEN_TO.findall(typed)}
            if _EDITOR_VERBS.intersection(words) or targets & named or _WRITES.search(typed):
                return True
        tight = squeezed(typed)
        return any(line in tight for line in self._telling)


class TranscriptPart(NamedTuple):
    kind: Kind
    lines: list[str]


class Transcript(NamedTuple):
    """`coined` are the names that the fix brings in, which the run had not seen before its first edit."""

    passages: list[TranscriptPart]
    coined: list[str]


def transcribe(run: LoggedRun, fix: Fix, *, prose: bool = True) -> Transcript:
    """Write out a run's commands, their output and the model's prose.

    From the first edit on, the model's prose is left out: it retells the patch in words that no rule can match.
    """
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
        TranscriptPart(kind, [kept for line in text.split("\n") if (kept := line.rstrip())])
        for (kind, _), text in zip(parts, texts, strict=True)
    ]
    return Transcript([passage for passage in passages if passage.lines], _coined(fix, "\n".join(seen)))


def _ends_the_run(action: Action) -> bool:
    command = str(action.arguments.get("command", ""))
    return action.tool in (*_ENDINGS, "think", "") or command in _ENDINGS or "SUBMIT_FINAL_OUTPUT" in command


def _prose(text: str) -> str:
    """Put each sentence on a line, so that one can go and the next stay.

    Code in prose is dropped, since it quotes the issue or drafts the fix.
    """
    text = text.rpartition("</think>")[2].strip().removeprefix("THOUGHT:").strip()
    return "\n".join(map(_sentence, _SENTENCE_END.sub("\n", _FENCED.sub("", text)).split("\n")))


def _sentence(text: str) -> str:
    """Mask a sentence that, by the way it is built, retells the issue or plans the fix."""
    lowered = text.lower()
    if _RETELLS_THE_ISSUE.search(lowered):
        return ISSUE_MASKED
    return PATCH_MASKED if _PLANS_THE_FIX.search(lowered) else text


def _command(action: Action) -> str:
    """Write a call as a command line, without its citations, which quote the issue and the faulty lines."""
    given = {name: value for name, value in action.arguments.items() if name not in ("evidence", "security_risk")}
    if action.tool in _SHELLS:
        return str(given.get("command") or given.get("keystrokes") or given.get("cmd") or "").strip()
    verb = given.pop("command", action.tool)
    return " ".join(str(value) for value in (verb, *given.values()) if value is not None)


def _output(action: Action) -> str:
    text = _WRAPPING.sub("", action.output or "").replace("\r\n", "\n")
    text = _COLOUR.sub("", _PROMPT.sub("", text)).replace("\r", "\n")
    text = text.replace("<returncode>", "exit code ").replace("</returncode>", "")
    may_be_diff = "@@ " in text or "diff" in action.typed
    return text[: diff.start()] + PATCH_MASKED if may_be_diff and (diff := _DIFF.search(text)) else text


def _coined(fix: Fix, seen: str) -> list[str]:
    """List the compound names that the fix brings in. A plain word in a new comment is no mark of the fix."""
    known = "\n".join([seen, *fix.lines("- ")])
    names = set(re.findall(r"\w{8,}", "\n".join(fix.lines("+"))))
    return sorted(name for name in names if re.search(r"[a-z](_[a-z]|[A-Z])", name) and name not in known)
