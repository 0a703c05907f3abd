"""Writing a pull request's review as one request: the user's message, the reviews, the threads and the failed checks.

Anyone can comment, and any test can print. So all their text is indented, and none of it can pass for a heading.
"""

from typing import NamedTuple

from ctxagent.agent.events import Listener
from ctxagent.agent.issues.failed_checks import FailedCheck, failed_checks
from ctxagent.agent.issues.github import indented, is_ours
from ctxagent.agent.issues.image_links import links_in
from ctxagent.agent.issues.pull_requests import Comment, Pull, Thread, open_threads, standing_reviews
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.text import counted, printable, shortened
from ctxagent.store.trajectory import ReviewThread

MAX_REVIEW_CHARS = 100_000

_COMMENT_CHARS = 4000
_THREAD_CHARS = 16_000
_HUNK_LINES, _HUNK_LINE_CHARS = 4, 300


class Review(NamedTuple):
    request: str
    threads: list[ReviewThread]
    image_links: list[str]


def read_review(pull: Pull, message: str, listener: Listener) -> Review:
    """Raises InputError if neither the `message` nor the pull request asks for anything."""

    def warn(text: str) -> None:
        listener(Notice(f"Warning: {text}"))

    def progress(text: str) -> None:
        listener(Notice(text, transient=True))

    progress("Reading the reviews")
    threads, reviews = list(open_threads(pull)), standing_reviews(pull)
    checks = list(failed_checks(pull, warn, progress))
    if not (message or threads or reviews or checks):
        raise InputError(f"{pull.url} has no open review and no failed check. Say what to change, as MESSAGE.")
    found = [
        counted(len(threads), "open thread"),
        counted(len(reviews), "review"),
        counted(len(checks), "failed check"),
    ]
    listener(Notice(f"The pull request has {found[0]}, {found[1]} and {found[2]}."))

    # If there is too much, a stranger's comments go first.
    room, kept = MAX_REVIEW_CHARS, {}
    parts = [(True, _check_text(check)) for check in checks]
    parts += [(review.is_of_team, f"Review by {_comment_text(review)}") for review in reviews]
    parts += [(any(each.is_of_team for each in thread.comments), _thread_text(thread)) for thread in threads]
    for index, (_, text) in sorted(enumerate(parts), key=lambda part: not part[1][0]):
        if len(text) <= room:
            kept[index], room = text, room - len(text)
    texts = [message, *(kept[index] for index in sorted(kept))]
    if left_out := len(parts) - len(kept):
        texts.append(f"({left_out} more are left out.)")
        warn(f"{left_out} threads, reviews or checks are left out, past {MAX_REVIEW_CHARS:,} characters. Resolve some.")
    numbered = enumerate(threads, len(checks) + len(reviews))
    shown = [(thread, kept[index]) for index, thread in numbered if index in kept]
    comments = [*reviews, *(comment for thread, _ in shown for comment in thread.comments)]
    return Review(
        "\n\n".join(filter(None, texts)),
        [_record(thread, text) for thread, text in shown],
        [link for comment in comments for link in links_in(comment.body, comment.html)],
    )


def _record(thread: Thread, text: str) -> ReviewThread:
    return ReviewThread(
        comment=thread.first_comment,
        url=thread.url,
        path=thread.path,
        line=thread.lines[1] if thread.lines else None,
        outdated=thread.outdated,
        answered=is_ours(thread.comments[-1].body),
        text=text,
    )


def _thread_text(thread: Thread) -> str:
    heading = f"Open thread on {_one_line(thread.path)}"
    parts = []
    if thread.lines:
        start, end = thread.lines
        heading += f", line {end}" if start >= end else f", lines {start} to {end}"
        heading += " of the base, where the pull request removes it" if thread.on_removed else ""
        lines = thread.hunk.rstrip("\n").split("\n")[-max(_HUNK_LINES, min(end - start + 1, 20)) :]
        parts.append(indented("\n".join(shortened(line, _HUNK_LINE_CHARS) for line in lines)))
    if thread.outdated:
        heading += " (outdated: the code has changed since, so this may have moved, or been dealt with)"
    said = ["  ctxagent answered." if is_ours(c.body) else f"  {_comment_text(c)}" for c in thread.comments]
    # The first comment raises the point, and the last ones say what came of it.
    dropped = 0
    while sum(map(len, said)) > _THREAD_CHARS and len(said) > 2:
        del said[1]
        dropped += 1
    said[1:1] = [f"  ({counted(dropped, 'comment')} left out.)"] if dropped else []
    return "\n".join([f"{heading}:", *parts, *said])


def _comment_text(comment: Comment) -> str:
    role = "" if comment.is_of_team else " (not of the team)"
    return f"{_one_line(comment.author)}{role}:\n{indented(shortened(comment.body, _COMMENT_CHARS))}"


def _check_text(check: FailedCheck) -> str:
    return f"Failed check {_one_line(check.name)}:\n{indented(check.text or '(It gives no reason.)')}"


def _one_line(text: str) -> str:
    return shortened(" ".join(printable(text).split()), 300)
