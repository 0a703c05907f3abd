"""A pull request's body, and the replies on it.

Text from the model, the repository or a comment is fenced, so it cannot mention, link or render.
"""

from collections.abc import Callable, Container, Iterable, Sequence

from ctxagent.agent.best_of.choice import HEADINGS, standings
from ctxagent.agent.delivery.annotated_patch import AnnotatedHunk, annotate, describe_region
from ctxagent.agent.proof.statements import SUPPORT_WORDS, statements
from ctxagent.agent.result import SUCCESSES, Result
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import code_block, encodable, shortened
from ctxagent.store.trajectory import ReviewThread

MAX_BODY_CHARS = 60_000  # GitHub takes 65,536.

_HEADLINES = {"proven": "**Proven.**", "checked": "**Checked.**"}
_NOT_PROVEN = "**Not proven.**"
_THREADS_LINKED = 50
_MARKS = {"bad": "❌", "warn": "⚠️", "good": "✅"}


def pull_request_body(
    result: Result, issue_url: str | None, redactor: Redactor, uncommitted: Container[str] = ()
) -> str:
    """Write the body, with secrets hidden. Its hunks are there to be read: the branch holds the exact patch.

    Of a file that has `uncommitted` changes it shows no context, since the user has not published those lines.
    """
    hide = redactor.for_publishing
    parts = [f"{'Fixes' if result.status in SUCCESSES else 'An attempt at'} {hide(issue_url)}"] if issue_url else []
    parts += [*verdict_parts(result, hide), "## Evidence"]
    return _with_hunks(parts, annotate(result.patch, result.evidence, result.hunks), hide, uncommitted)


def reply_body(
    result: Result, opening: str, uncited: Sequence[ReviewThread], redactor: Redactor, uncommitted: Container[str]
) -> str:
    """Write the comment on a later round: the verdict on the whole patch, and the evidence for what is new in it."""
    hide = redactor.for_publishing
    parts = [opening, *verdict_parts(result, hide)]
    if uncited:
        links = [f"- {thread.url}" for thread in uncited[:_THREADS_LINKED]]
        links += [f"- and {len(more)} more"] if (more := uncited[_THREADS_LINKED:]) else []
        parts += ["## Open threads that no change cites", "\n".join(links)]
    hunks = list(annotate(result.round.interdiff, result.round.evidence)) if result.round else []
    return _with_hunks([*parts, "## What this round changes"] if hunks else parts, hunks, hide, uncommitted)


def thread_reply(
    result: Result, hunks: Sequence[AnnotatedHunk], comment_url: str, redactor: Redactor, uncommitted: Container[str]
) -> str:
    """Write the answer in a review thread that these `hunks` cite."""
    headline = _HEADLINES.get(result.status, _NOT_PROVEN)
    opening = f"{result.pushed} makes this change, which cites this thread. {headline} The verdict is in {comment_url}"
    return _with_hunks([opening], hunks, redactor.for_publishing, uncommitted)


def verdict_parts(result: Result, hide: Callable[[str], str]) -> list[str]:
    """The paragraphs of Markdown that give a result's summary, verdict and proof."""

    def quoted(text: str, language: str = "text") -> str:
        return fenced(hide(text), language)

    parts = [quoted(result.summary)] if result.summary else []
    parts += ["## Verdict", _HEADLINES.get(result.status, _NOT_PROVEN)]
    for statement in statements(result.verdict, result.proof, result.kind):
        parts.append(f"{_MARKS.get(statement.tone, '')} **{statement.label}:** {statement.text}".lstrip())
        parts += [quoted("\n".join(statement.details))] if statement.details else []
    parts += [quoted(check.output) for check in result.checks[:5] if check.result == "failed" and check.output]
    if (proof := result.proof) and proof.command:
        parts += ["## Proof", quoted(proof.command, "sh")]
        for label, run in (("Without the change", proof.before), ("With it", proof.after)):
            parts += [f"{label}, exit code {run.exit_code}:", quoted(run.output or "(no output)")] if run else []
    if best_of := result.best_of:
        rows = [HEADINGS, ["---"] * len(HEADINGS), *standings(best_of)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += ["## Why this attempt", hide(best_of.reason), hide(table)]
        if best_of.judge and (said := best_of.judge.explanations.get(best_of.winner or 0)):
            parts += ["The judge, a model, wrote:", quoted(said)]
    if held := [file for file in result.left_out if file.code not in ("scratch", "backup")]:
        parts += ["## Left out of this change", quoted("\n".join(f"{file.path}: {file.reason}" for file in held))]
    return parts


def _with_hunks(
    parts: list[str], hunks: Iterable[AnnotatedHunk], hide: Callable[[str], str], uncommitted: Container[str]
) -> str:
    for hunk in hunks:
        lines = hunk.diff.split("\n")
        if hunk.path in uncommitted:
            lines = [line for line in lines if not line.startswith((" ", "@@"))]
        block = [fenced(hide("\n".join([hunk.path, *lines])), "diff")]
        if hunk.support:
            block.append(f"This hunk: {'; '.join(SUPPORT_WORDS[support] for support in hunk.support)}.")
        for cited in hunk.citations:
            said = cited.quote or describe_region(cited)
            block.append(fenced(hide(f"Cited from {cited.source} ({cited.verdict}):\n{said}")))
        if sum(map(len, parts + block)) > MAX_BODY_CHARS:
            parts.append("The evidence for the remaining hunks is in the run's trajectory.")
            break
        parts += block if hunk.citations else [*block, "Nothing was cited for this hunk."]
    return encodable("\n\n".join([*parts, "Written by a model, through ctxagent."]))


def fenced(text: str, language: str = "text") -> str:
    return code_block(shortened(text.rstrip(), 4000), language)
