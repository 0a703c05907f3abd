"""Answering on a pull request: one comment with the verdict, and a reply in each thread that a change cites."""

from collections.abc import Container, Sequence

from ctxagent.agent.delivery.annotated_patch import AnnotatedHunk, annotate
from ctxagent.agent.delivery.pull_request import reply_body, thread_reply
from ctxagent.agent.gate.citations import REQUEST
from ctxagent.agent.gate.quotes import find_quote, read_output
from ctxagent.agent.issues.pull_requests import Pull
from ctxagent.agent.result import Result
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store.trajectory import ReviewThread

# GitHub limits how fast content may be made.
_MOST_THREAD_REPLIES = 30


def why_not_pushed(result: Result) -> str | None:
    """A commit on someone's branch cannot be marked as a draft, so one that does harm or is half done stays off it."""
    if result.stop_reason != "submitted":
        return "the run stopped before the model had submitted"
    if result.verdict.breaks_something:
        return "the patch breaks something that works on the base"
    return None if result.patch else "the round takes away all of the pull request's changes"


def reply(
    pull: Pull, result: Result, threads: Sequence[ReviewThread], redactor: Redactor, uncommitted: Container[str]
) -> str:
    """Returns the URL of the comment. No thread is resolved: that is for whoever opened it."""
    hunks = list(annotate(result.round.interdiff, result.round.evidence)) if result.round else []
    behind = [_threads_cited(hunk, threads) for hunk in hunks]
    cited = {thread: [hunk for hunk, found in zip(hunks, behind, strict=True) if thread in found] for thread in threads}
    opening = f"Nothing was pushed, because {why_not_pushed(result) or 'the branch needed no change'}."
    opening = f"Added {result.pushed} to this branch." if result.pushed else opening
    uncited = [thread for thread in threads if not cited[thread] and not thread.answered]
    url = pull.repo.comment(pull.number, reply_body(result, opening, uncited, redactor, uncommitted))
    for thread in [thread for thread in threads if cited[thread] and result.pushed][:_MOST_THREAD_REPLIES]:
        body = thread_reply(result, cited[thread], url, redactor, uncommitted)
        pull.repo.reply_in_thread(pull.number, thread.comment, body)
    return url


def _threads_cited(hunk: AnnotatedHunk, threads: Sequence[ReviewThread]) -> list[ReviewThread]:
    """Several threads may say the same, as in "Needs a test". Then those on the hunk's own file are meant."""
    found = []
    for cited in hunk.citations:
        if (cited.source, cited.verdict) == (REQUEST, "valid"):
            holders = [thread for thread in threads if any(find_quote(cited.quote or "", read_output(thread.text)))]
            found += [thread for thread in holders if thread.path.endswith(hunk.path)] or holders
    return found
