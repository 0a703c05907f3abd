"""What `ctxagent verify` does."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, get_args

from ctxagent.agent.events import Listener
from ctxagent.agent.gate.citations import REQUEST, in_round
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.issues.issue import Issue, read_attachments, read_issue, with_images
from ctxagent.agent.result import SUCCESSES
from ctxagent.agent.tools.submit import standing_verdict
from ctxagent.agent.verify import best_of, format_1
from ctxagent.agent.verify.comparing import compare_ends, output_remark, same_image
from ctxagent.agent.verify.consistency import impossibility, inconsistencies
from ctxagent.agent.verify.conversation import commands_told
from ctxagent.agent.verify.environment import not_granted, open_environment
from ctxagent.agent.verify.outputs import same_but_for_secrets
from ctxagent.agent.verify.record import StoredRun, read_run
from ctxagent.agent.verify.replay import Replay
from ctxagent.agent.verify.report import Citations, Kind, Remark, Verification, verdict_of
from ctxagent.agent.verify.rounds import check_beginnings, check_interdiff, read_earlier_rounds
from ctxagent.agent.verify.tree import Tree, check_commit, history_note, open_tree
from ctxagent.agent.verify.unchecked import unchecked_parts
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import some_of
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.config import Config
from ctxagent.store.trajectory import Citation, End, Image, PatchVerdict, Reply

# A value that varies can be the same twice by chance, as a short duration often is.
_MOST_REPEATS = 3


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


class _Checked(NamedTuple):
    """What the replay of one trajectory came to. `end` is the replay's own."""

    replay: Replay
    end: End
    patch_matches: bool
    remarks: list[Remark]


async def verify(folder: Path, reviewer: Reviewer, listener: Listener = ignore) -> Verification:
    """Raises CtxagentError if the run cannot be read, its tree is not found, or the sandbox fails."""
    if reviewer.attach and reviewer.issue is None:
        raise InputError("--attach gives the images of --issue. Pass that too.")
    with explained_os_errors(), contextlib.ExitStack() as stack:
        run = read_run(folder, reviewer.config.agent)
        if problem := impossibility(run) or (run.best_of and best_of.false_winner(folder, run.best_of)):
            return _not_replayed(run, [_impossible(problem)])
        listener(Notice("Copying the repository", transient=True))
        tree = await asyncio.to_thread(open_tree, stack, run, reviewer.repo, reviewer.config.sandbox.let_in)
        rounds = read_earlier_rounds(run, reviewer.config.agent)
        beginnings = await asyncio.to_thread(check_beginnings, run, rounds, tree)
        if any(remark.kind == "contradicted" for remark in beginnings):  # Its calls would run on other files.
            return _not_replayed(run, beginnings)
        # The base may have been the checkout only when the first round began.
        commit = await asyncio.to_thread(check_commit, next(iter(rounds.values()), run).start, tree)
        issue = None
        if reviewer.issue is not None:
            issue = await asyncio.to_thread(read_issue, reviewer.issue, tree.checkout)
            issue = await with_images(issue, read_attachments(reviewer.attach), issue.image_host.fetch, listener)
        environment, description = await open_environment(
            stack, tree, run, reviewer.config, reviewer.allow_setup, listener
        )
        replay, end, patch_matches, remarks = await _check(run, environment, issue, reviewer, listener)
        remarks += await _check_best_of(run, replay.gate, environment, reviewer, listener)
        remarks += beginnings
        doubted = set(replay.gate.unconfirmed)
        for number, earlier in rounds.items():
            listener(Notice(f"Replaying round {number}", transient=True))
            found, unconfirmed = await _check_earlier_round(earlier, tree, issue, reviewer, listener)
            remarks += [updated(remark, where=f"round {number}, {remark.where}") for remark in found]
            doubted |= {(in_round(number, r), updated(c, source=in_round(number, c.source))) for r, c in unconfirmed}

    remarks += filter(
        None, [commit.remark, *_compare_issues(run, issue), *_lacking_evidence(replay.gate), _lacking_proof(end)]
    )
    notes = [*_notes(run, end, issue, description), commit.note, *not_granted(run.sessions[-1], reviewer.config)]
    notes.append(history_note(run.start, tree))
    return Verification(
        status=verdict_of(remarks, cited_only=reviewer.cited_only),
        run=str(folder),
        recorded_status=run.end.status,
        checked_against=tree.description,
        environment=description,
        calls=len(run.replies),
        patch_matches=patch_matches,
        citations=_count_citations(end, doubted, issue),
        proof=end.proof,
        evidence=end.evidence,
        kind=end.kind,
        **{name: getattr(end, name) for name in PatchVerdict.model_fields},
        remarks=sorted(remarks, key=lambda remark: get_args(Kind).index(remark.kind)),
        notes=list(filter(None, notes)),
        unchecked=list(unchecked_parts(run, issue)),
    )


async def _check(
    run: StoredRun, environment: Environment, issue: Issue | None, reviewer: Reviewer, listener: Listener
) -> _Checked:
    """Replay the run, and do so again while that may show an output which differs to vary by itself."""
    replay = Replay(run, environment, issue, reviewer.config.model.secrets, listener)
    await replay.execute()
    for _ in range(_MOST_REPEATS):
        if not any(output.is_worth_repeating() for output in replay.outputs.values()):
            break
        listener(Notice("Replaying once more, to see which parts of the outputs vary", transient=True))
        repeat = Replay(run, environment, issue, reviewer.config.model.secrets, listener)
        await repeat.execute()
        for place in replay.outputs.keys() & repeat.outputs.keys():
            replay.outputs[place].repeats.append(repeat.outputs[place].replayed)

    end = replay.episode.end(run.end.stop_reason, run.end.error)
    remarks = [*filter(None, map(output_remark, replay.outputs.values())), *replay.remarks]
    is_format_1 = run.start.version == 1
    patch = await asyncio.to_thread(make_patch, replay.gate.tracker.patch(), show_moves=not is_format_1)
    patch_matches = patch == run.patch
    if is_format_1 and not patch_matches:  # This release may have resumed it.
        patch_matches = await asyncio.to_thread(make_patch, replay.gate.tracker.patch()) == run.patch
    if not patch_matches:
        remarks.append(Remark(kind="contradicted", where="patch", message="patch.diff is not what the calls produce."))
    elif run.end.patch_sha256 not in (None, digest(run.patch)):
        remarks.append(Remark(kind="contradicted", where="end", message="The recorded checksum is not the patch's."))
    recorded_end = format_1.comparable_end(run.end, end) if is_format_1 else run.end
    remarks += compare_ends(recorded_end, end, _standing_submission(run, replay.gate))
    remarks += await asyncio.to_thread(lambda: list(check_interdiff(run, replay.gate)))
    return _Checked(replay, end, patch_matches, [*remarks, *inconsistencies(run)])


async def _check_earlier_round(
    run: StoredRun,
    tree: Tree,
    issue: Issue | None,
    reviewer: Reviewer,
    listener: Listener,
) -> tuple[list[Remark], set[tuple[str, Citation]]]:
    """Replay a round whose changes the patch may still hold. It need not have been proven itself.

    Returns the remarks, and the citations that did not come again.
    """
    if problem := impossibility(run):
        return [_impossible(problem)], set()
    with contextlib.ExitStack() as stack:
        if run.start.version == 1:
            tree = tree._replace(snapshot=stack.enter_context(contextlib.closing(tree.snapshot.as_in_format_1())))
        environment, _ = await open_environment(stack, tree, run, reviewer.config, reviewer.allow_setup, listener)
        checked = await _check(run, environment, issue, reviewer, listener)
    return [*checked.remarks, *_lacking_evidence(checked.replay.gate)], checked.replay.gate.unconfirmed


def _standing_submission(run: StoredRun, gate: Gate) -> Reply | None:
    """The recorded reply from which the end record takes its proof and its verdict."""
    standing = standing_verdict(gate)
    return next((r for r in reversed(run.replies) if r.final or (standing and r.id == standing.id)), None)


async def _check_best_of(
    run: StoredRun, winner: Gate, environment: Environment, reviewer: Reviewer, listener: Listener
) -> list[Remark]:
    async def replay_rival(folder: Path) -> tuple[Gate, list[Remark]]:
        """Only its row is shown to a reviewer, so its outputs need not come again."""
        rival = read_run(folder, reviewer.config.agent)
        if problem := impossibility(rival):
            return Gate(environment.snapshot, "", "off"), [_impossible(problem)]
        checked = await _check(rival, environment, None, reviewer, listener)
        return checked.replay.gate, [remark for remark in checked.remarks if remark.kind not in ("differs", "varies")]

    if run.best_of is None:
        return []
    remarks = list(best_of.check_choice(run, run.best_of))
    if best_of.has_attempts(run.folder, run.best_of):
        remarks += await best_of.check_attempts(run, run.best_of, winner, replay_rival, environment)
    return remarks


def _not_replayed(run: StoredRun, remarks: list[Remark]) -> Verification:
    return Verification(status="contradicted", run=str(run.folder), recorded_status=run.end.status, remarks=remarks)


def _impossible(problem: str) -> Remark:
    return Remark(kind="contradicted", where="record", message=f"{problem} Nothing was replayed.")


def _compare_issues(run: StoredRun, issue: Issue | None) -> Iterator[Remark]:
    """The reviewer's copy may go on with paragraphs and images that were added since."""
    if issue is None:
        return
    start = run.start
    paragraphs = start.issue.count("\n\n") + 1
    own, recorded = (
        "\n\n".join(Redactor().for_model(text).split("\n\n")[:paragraphs]) for text in (issue.text, start.issue)
    )
    if not same_but_for_secrets(recorded, own):
        yield Remark(kind="unconfirmed", where="issue", message="The run was given another text than yours.")
    if issue.url and start.issue_url and issue.url != start.issue_url:
        yield Remark(kind="unconfirmed", where="issue", message="The run names another issue's address than yours.")
    if issue.images and not all(any(_same_picture(image, own) for own in issue.images) for image in start.images):
        yield Remark(kind="unconfirmed", where="issue", message="The run was given an image that is none of yours.")


def _same_picture(recorded: Image, own: Image) -> bool:
    """The reviewer may have saved the file under another name."""
    return same_image(recorded, updated(own, name=recorded.name))


def _lacking_evidence(gate: Gate) -> Iterator[Remark]:
    """A true record need not be that of a good run. Else switching the gate off would be the easiest forgery."""
    if gate.mode == "off":
        yield Remark(kind="unsupported", where="gate", message="The run had `--evidence off`, so it cites nothing.")
    for reply in gate.replies.values():
        if reply.findings and reply.changes and not reply.undone:
            message = f"`--evidence warn` let this change stand, which the gate refuses: {reply.findings[0].code}."
            yield Remark(kind="unsupported", where=reply.id, message=message)


def _lacking_proof(end: End) -> Remark | None:
    if end.status in SUCCESSES:
        return None
    unproven = "The patch breaks something that worked." if end.breaks_something else "The fix is not proven."
    said = {"no_patch": "There is no patch.", "error": "The run ended with an error."}.get(end.status)
    return Remark(kind="unsupported", where="proof", message=said or unproven)


def _count_citations(end: End, doubted: set[tuple[str, Citation]], issue: Issue | None) -> Citations:
    behind = {(hunk.reply, cited) for hunk in end.evidence for cited in hunk.citations}
    holding = [
        cited
        for reply, cited in behind
        if cited.verdict == "valid"
        if (reply, Citation(source=cited.source, quote=cited.quote, region=cited.region)) not in doubted
    ]
    of_issue = [cited for cited in holding if cited.source.startswith("issue")]
    on_trust = sum(issue is None or bool(cited.region and not issue.images) for cited in of_issue)
    on_trust += sum(cited.source.endswith(REQUEST) for cited in holding)
    return Citations(total=len(behind), reproduced=len(holding) - on_trust, on_trust=on_trust)


def _notes(run: StoredRun, end: End, issue: Issue | None, environment: str) -> Iterator[str]:
    briefing = run.sessions[-1].briefing
    if issue and issue.text != run.start.issue:
        yield "Your copy of the issue differs from the recorded one. Quotes were checked against yours."
    if told := commands_told(run):
        yield told
    if (revision := run.start.revision) and revision.earlier:
        yield f"This is round {revision.number}. The earlier runs that came with it were replayed too."
    if revision and revision.origin:
        yield f"It began with the pull request's commit {revision.origin.head}, for whose own changes nothing is cited."
    if run.best_of:
        yield f"This is the winner of {run.best_of.size} attempts."
    if briefing.tries > 1:
        yield f"This is try {briefing.tries}."
    if briefing.sandbox != environment.partition(",")[0]:
        yield f"The run had another kind of sandbox ({briefing.sandbox[:20]}), whose programs may print other things."
    if len({session.environment.model_dump_json() for session in run.sessions}) > 1:
        yield "The run was resumed with another environment. All of it was replayed in the last."
    if run.start.version == 1 and end.left_out:
        paths = some_of([file.path for file in end.left_out])
        yield f"The run's format has no list of the files that were left out of the patch. They are: {paths}."
    if run.start.ctxagent != version("ctxagent"):
        yield f"The run was made by ctxagent {run.start.ctxagent[:20]}, whose gate may differ from this release's."
