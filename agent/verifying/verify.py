"""What `ctxagent verify` does."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from ctxagent.agent.events import Listener, Notice, ignore
from ctxagent.agent.issue import Issue, read_issue
from ctxagent.agent.issue_images import read_attachments, with_images
from ctxagent.agent.verifying.comparing import compare_ends
from ctxagent.agent.verifying.environment import not_granted, open_environment
from ctxagent.agent.verifying.record import StoredRun, impossibility, read_run
from ctxagent.agent.verifying.replay import Replay
from ctxagent.agent.verifying.report import Citations, Kind, Remark, Verification, verdict_of
from ctxagent.agent.verifying.tree import open_tree
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.config import Config
from ctxagent.store.contest import read_contest
from ctxagent.store.errors import InputError, explained_os_errors
from ctxagent.store.trajectory import Citation, End


@dataclass(frozen=True, kw_only=True)
class Reviewer:
    """What the reviewer brings. `issue` and `attach` are as for `solve`.

    With `cited_only`, an output that does not come again counts only through the citations of it.
    """

    config: Config
    repo: str | None = None
    issue: str | Path | int | None = None
    attach: Sequence[Path] = ()
    allow_setup: bool = False
    cited_only: bool = False


async def verify(folder: Path, reviewer: Reviewer, listener: Listener = ignore) -> Verification:
    """Raises CtxagentError if the run cannot be read, its tree is not found, or the sandbox fails."""
    if reviewer.attach and reviewer.issue is None:
        raise InputError("--attach gives the images of --issue. Pass that too.")
    with explained_os_errors(), contextlib.ExitStack() as stack:
        run = read_run(folder, reviewer.config.agent)
        if problem := impossibility(run):
            remarks = [Remark(kind="contradicted", where="record", message=f"{problem} Nothing was replayed.")]
            return Verification(status="contradicted", run=str(folder), recorded_status=run.end.status, remarks=remarks)
        listener(Notice("Copying the repository", transient=True))
        tree = await asyncio.to_thread(open_tree, stack, run, reviewer.repo)
        issue = None
        if reviewer.issue is not None:
            issue = await asyncio.to_thread(read_issue, reviewer.issue, tree.checkout)
            issue = await with_images(issue, read_attachments(reviewer.attach), issue.image_host.fetch, listener)
        environment, description = await open_environment(
            stack, tree, run.sessions[-1], reviewer.config, reviewer.allow_setup, listener
        )
        replay = Replay(run, environment, issue, reviewer.config.model.secrets, listener)
        await replay.execute()
        end = replay.episode.end(run.end.stop_reason, run.end.error)
        patch_matches = await asyncio.to_thread(make_patch, replay.gate.ledger.patch()) == run.patch

    remarks = [*replay.remarks, *_about_the_whole(run, end, patch_matches), *_lacking_support(replay, end)]
    if issue and not issue.text.startswith(run.start.issue):  # Comments may have been added since.
        remarks.append(Remark(kind="differs", where="issue", message="The run was given another text than yours."))
    return Verification(
        status=verdict_of(remarks, cited_only=reviewer.cited_only),
        run=str(folder),
        recorded_status=run.end.status,
        checked_against=tree.description,
        environment=description,
        calls=len(run.replies),
        patch_matches=patch_matches,
        citations=_count_citations(replay, end, issue),
        proof=end.proof,
        evidence=end.evidence,
        remarks=sorted(remarks, key=lambda remark: get_args(Kind).index(remark.kind)),
        notes=[*_notes(run, issue, description), *not_granted(run.sessions[-1], reviewer.config)],
    )


def _about_the_whole(run: StoredRun, end: End, patch_matches: bool) -> Iterator[Remark]:
    if not patch_matches:
        yield Remark(kind="contradicted", where="patch", message="patch.diff is not what the run's calls produce.")
    yield from compare_ends(run.end, end, next((reply.proof for reply in run.replies if reply.final), None))


def _lacking_support(replay: Replay, end: End) -> Iterator[Remark]:
    """A true record need not be that of a good run. Else switching the gate off would be the easiest forgery."""
    if replay.gate.mode == "off":
        yield Remark(kind="unsupported", where="gate", message="The run had `--evidence off`, so it cites nothing.")
    for reply in replay.gate.replies.values():
        if reply.findings and reply.changes and not reply.undone:
            message = f"`--evidence warn` let this change stand, which the gate refuses: {reply.findings[0].code}."
            yield Remark(kind="unsupported", where=reply.id, message=message)
    if end.status != "proven":
        said = {"no_patch": "There is no patch.", "error": "The run ended with an error."}.get(end.status)
        yield Remark(kind="unsupported", where="proof", message=said or "The fix is not proven.")


def _count_citations(replay: Replay, end: End, issue: Issue | None) -> Citations:
    behind = {(hunk.reply, cited) for hunk in end.evidence for cited in hunk.citations}
    holding = [
        cited
        for reply, cited in behind
        if cited.verdict == "valid"
        if (reply, Citation(source=cited.source, quote=cited.quote, region=cited.region)) not in replay.gate.unconfirmed
    ]
    of_issue = [cited for cited in holding if cited.source not in replay.gate.replies]
    on_trust = sum(issue is None or bool(cited.region and not issue.images) for cited in of_issue)
    return Citations(total=len(behind), reproduced=len(holding) - on_trust, on_trust=on_trust)


def _notes(run: StoredRun, issue: Issue | None, environment: str) -> Iterator[str]:
    briefing = run.sessions[-1].briefing
    if issue and issue.text != run.start.issue:
        yield "Your copy of the issue differs from the recorded one. Quotes were checked against yours."
    if contest := read_contest(run.folder):
        yield f"This is the winner of {contest.size} attempts. The choice among them was not made again."
    if briefing.tries > 1:
        yield f"This is try {briefing.tries}. The earlier ones are runs of their own, and were not checked."
    if briefing.sandbox != environment.partition(",")[0]:
        yield f"The run had another kind of sandbox ({briefing.sandbox[:20]}), whose programs may print other things."
    if len({session.environment.model_dump_json() for session in run.sessions}) > 1:
        yield "The run was resumed with another environment. All of it was replayed in the last."
    if run.start.ctxagent != version("ctxagent"):
        yield f"The run was made by ctxagent {run.start.ctxagent[:20]}, whose gate may differ from this release's."
