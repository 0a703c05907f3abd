"""The parts of a record that no replay can check. Every other field is checked, and a test holds `verify` to that.

A field is named by its record and its path there, and stands for everything below it.
"""

from collections.abc import Iterator

from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.verify.best_of import has_attempts
from ctxagent.agent.verify.record import StoredRun
from ctxagent.agent.verify.report import Unchecked

MODEL = Unchecked(
    what="Which model answered, and that a model wrote the calls, its words and the summary.",
    fields=[
        "briefing.model",
        "briefing.policy",
        "step.turn.native",
        "step.turn.tokens",
        "step.turn.form",
        "step.turn.cut_short",
        "step.turn.garbled",
    ],
)
COSTS = Unchecked(
    what="The tokens and cost of each turn (their sums are checked), and all times and durations.",
    fields=["start.started_at", "step.turn.seconds", "step.replies.seconds", "end.seconds", "best_of.seconds"],
)
MACHINE = Unchecked(
    what="The author's machine: its paths, release and sandbox, and the settings that leave no trace in the steps.",
    fields=[
        "start.repo",
        "start.images.name",
        "start.ctxagent",
        "start.version",
        "start.history",
        "briefing.sandbox",
        "briefing.config",
    ],
)
BY_PRODUCTS = Unchecked(what="The content of the files that programs left outside the patch.", fields=[])
OLD_LINES = Unchecked(what="The line numbers of the evidence, which this older format counted otherwise.", fields=[])
ISSUE = Unchecked(what="That the recorded issue is the real one. Pass --issue to check it.", fields=[])
ISSUE_URL = Unchecked(what="The issue's address. Pass it as --issue to check it.", fields=["start.issue_url"])
ISSUE_IMAGES = Unchecked(what="The issue's images. Pass them with --attach to check them.", fields=["start.images"])
REQUESTS = Unchecked(
    what="That each round's request is the real one, and where its earlier rounds and its pull request were.",
    fields=["start.revision.earlier.folder", "start.revision.origin.url", "start.revision.threads"],
)
EARLIER_TRIES = Unchecked(what="The earlier tries, and what they cost. Each is a run that can be verified.", fields=[])
STOP = Unchecked(what="Why the run stopped, and the words of its error.", fields=["end.stop_reason", "end.error"])
JUDGE = Unchecked(what="The scores and the explanations of the judge, which is a model.", fields=["best_of.judge"])
RIVALS = Unchecked(what="The attempts that lost, since their folders are missing.", fields=["best_of.entries"])


def unchecked_parts(run: StoredRun, issue: Issue | None) -> Iterator[Unchecked]:
    """What is left unchecked in this run. `issue` is the reviewer's own copy, if they gave one."""
    yield from (MODEL, COSTS, MACHINE)
    if any(change.role == "scratch" for reply in run.replies if reply.command for change in reply.changes):
        yield BY_PRODUCTS
    if run.start.version == 1:
        yield OLD_LINES
    if issue is None:
        yield ISSUE
    if run.start.issue_url and not (issue and issue.url):
        yield ISSUE_URL
    if run.start.images and not (issue and issue.images):
        yield ISSUE_IMAGES
    if run.start.revision:
        yield REQUESTS
    if run.sessions[0].briefing.tries > 1:
        yield EARLIER_TRIES
    if run.end.stop_reason != "submitted":
        yield STOP
    if run.best_of and run.best_of.judge:
        yield JUDGE
    if run.best_of and not has_attempts(run.folder, run.best_of):
        yield RIVALS
