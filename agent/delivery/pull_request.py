"""A pull request's body. Text from the model or the repository is fenced, so it cannot mention, link or render."""

import re
from collections.abc import Container

from ctxagent.agent.best_of.choice import HEADINGS, standings
from ctxagent.agent.delivery.annotated_patch import annotate, describe_region
from ctxagent.agent.proof.statements import SUPPORT_WORDS, statements
from ctxagent.agent.result import SUCCESSES, Result
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable, shortened

MAX_BODY_CHARS = 60_000  # GitHub takes 65,536.

_HEADLINES = {"proven": "**Proven.**", "checked": "**Checked.**"}
_MARKS = {"bad": "❌", "warn": "⚠️", "good": "✅"}


def pull_request_body(
    result: Result, issue_url: str | None, redactor: Redactor, uncommitted: Container[str] = ()
) -> str:
    """Write the body, with secrets hidden. Its hunks are there to be read: the branch holds the exact patch.

    Of a file that has `uncommitted` changes it shows no context, since the user has not published those lines.
    """
    hide = redactor.for_publishing

    def fenced(text: str, language: str = "text") -> str:
        return _fenced(hide(text), language)

    parts = [f"{'Fixes' if result.status in SUCCESSES else 'An attempt at'} {hide(issue_url)}"] if issue_url else []
    parts += [fenced(result.summary)] if result.summary else []
    parts += ["## Verdict", _HEADLINES.get(result.status, "**Not proven.**")]
    for statement in statements(result.verdict, result.proof, result.kind):
        parts.append(f"{_MARKS[statement.tone]} **{statement.label}:** {statement.text}")
        parts += [fenced("\n".join(statement.details))] if statement.details else []
    parts += [fenced(check.output) for check in result.checks[:5] if check.result == "failed" and check.output]
    if proof := result.proof:
        parts += ["## Proof", fenced(proof.command, "sh")]
        for label, run in (("Without the change", proof.before), ("With it", proof.after)):
            parts += [f"{label}, exit code {run.exit_code}:", fenced(run.output or "(no output)")] if run else []
    if best_of := result.best_of:
        rows = [HEADINGS, ["---"] * len(HEADINGS), *standings(best_of)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts += ["## Why this attempt", hide(best_of.reason), hide(table)]
        if best_of.judge and (said := best_of.judge.explanations.get(best_of.winner or 0)):
            parts += ["The judge, a model, wrote:", fenced(said)]
    if held := [file for file in result.left_out if file.code not in ("scratch", "backup")]:
        parts += ["## Left out of this change", fenced("\n".join(f"{file.path}: {file.reason}" for file in held))]
    parts.append("## Evidence")
    for hunk in annotate(result.patch, result.evidence, result.hunks):
        lines = hunk.diff.split("\n")
        if hunk.path in uncommitted:
            lines = [line for line in lines if not line.startswith((" ", "@@"))]
        block = [fenced("\n".join([hunk.path, *lines]), "diff")]
        if hunk.support:
            block.append(f"This hunk: {'; '.join(SUPPORT_WORDS[support] for support in hunk.support)}.")
        for cited in hunk.citations:
            said = cited.quote or describe_region(cited)
            block.append(fenced(f"Cited from {cited.source} ({cited.verdict}):\n{said}"))
        if sum(map(len, parts + block)) > MAX_BODY_CHARS:
            parts.append("The evidence for the remaining hunks is in the run's trajectory.")
            break
        parts += block if hunk.citations else [*block, "Nothing was cited for this hunk."]
    return encodable("\n\n".join([*parts, "Written by a model, through ctxagent."]))


def _fenced(text: str, language: str = "text") -> str:
    text = shortened(text.rstrip(), 4000)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
