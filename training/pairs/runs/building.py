"""From two matched runs to a mirrored pair: both are masked alike, and shortened to one length."""

from dataclasses import dataclass
from itertools import groupby, islice

from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.common.text import encodable
from ctxagent.evals.importing.record import LoggedRun
from ctxagent.evals.probe.question import ask
from ctxagent.store.pair import Pair, Provenance, Split
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.mirroring import MirroredPair, PairSide, mirror
from ctxagent.training.pairs.runs.masking import MASKS, Mask, code_in
from ctxagent.training.pairs.runs.matching import MiningSettings
from ctxagent.training.pairs.runs.shortening import GAP, landmarks, shorten, shorten_issue
from ctxagent.training.pairs.runs.transcript import Transcript, TranscriptPart, transcribe
from ctxagent.training.pairs.tokens import TokenCounter

# Of the budget, once the question's own words are paid for.
QUERY_SHARE, ANSWER_SHARE = 0.25, 0.3
LONGER_BY_AT_MOST = 1.1

FITS = Filter("patches fit the budget", "couples", "Raise --max-tokens.")
SHOWS_THE_CODE = Filter(
    "both show the code", "couples", "No run shows the lines that it goes on to change, or --max-tokens cuts them."
)
DISTINCT = Filter("contexts differ", "couples", "Once masked and shortened the runs are alike. Raise --max-tokens.")


@dataclass(frozen=True)
class RunContext:
    """All that is needed of a run, with secrets redacted."""

    issue: str
    fix: Fix
    transcript: Transcript
    origin: Provenance
    evaluation: bool

    @classmethod
    def of(cls, run: LoggedRun, *, prose: bool = True) -> "RunContext":
        fix = Fix.of_run(run)
        origin = Provenance(
            place=encodable(run.place), repo=encodable(run.repo), task=encodable(run.task), run=run.digest
        )
        issue = redact_secrets(encodable(run.issue))
        return cls(issue, fix, transcribe(run, fix, prose=prose), origin, run.evaluation)


def build_pairs(
    sides: tuple[RunContext, RunContext], split: Split, settings: MiningSettings, count: TokenCounter, funnel: Funnel
) -> MirroredPair:
    """Build the mirrored pair of two runs. It is empty if a filter drops it."""
    room = settings.max_tokens - count(ask(Pair(query="", answer="", supporting="", near_miss=""), "A").text)
    answers = [_answer(side.fix, int(room * ANSWER_SHARE), count) for side in sides]
    queries = [shorten_issue(side.issue, int(room * QUERY_SHARE), count) for side in sides]
    if not funnel.passes(FITS, all(answers) and all(queries)):
        return []
    room -= max(count(query) + count(answer) for query, answer in zip(queries, answers, strict=True))
    # Where parts are joined, a tokenizer may need a token more than for the parts alone.
    contexts = _contexts(sides, (room - 4) // 2, count)
    if not funnel.passes(SHOWS_THE_CODE, all(map(_shows_the_code, sides, contexts))):
        return []
    if not funnel.passes(DISTINCT, all(_content(a) - _content(b) for a, b in (contexts, contexts[::-1]))):
        return []
    halves = [PairSide(queries[own], answers[own], contexts[own], sides[own].origin) for own in (0, 1)]
    evaluation = any(side.evaluation for side in sides)
    return mirror(halves, (queries, answers, contexts), split=split, evaluation=evaluation)


def masked(transcript: Transcript, mask: Mask) -> list[TranscriptPart]:
    """Mask a transcript. Neighbouring masks become one, since their number would tell the patch's size."""
    lines = iter(mask.apply([line for passage in transcript.passages for line in passage.lines]))
    passages = []
    for kind, own in transcript.passages:
        groups = groupby(islice(lines, len(own)), MASKS.__contains__)
        kept = [line for is_mask, group in groups for line in (islice(group, 1) if is_mask else group)]
        if kind == "command" and kept[0] in MASKS:
            kept[0] = f"$ {kept[0]}"
        passages.append(TranscriptPart(kind, kept))
    return passages


def _answer(fix: Fix, tokens: int, count: TokenCounter) -> str:
    return next((answer for answer in map(redact_secrets, fix.as_answers()) if count(answer) <= tokens), "")


def _contexts(sides: tuple[RunContext, RunContext], tokens: int, count: TokenCounter) -> list[str]:
    fixes, coined = [side.fix for side in sides], [name for side in sides for name in side.transcript.coined]
    mask = Mask([side.issue for side in sides], fixes, coined)
    both = [masked(side.transcript, mask) for side in sides]
    shortest = min(count("\n".join(line for passage in passages for line in passage.lines)) for passages in both)
    tokens = min(tokens, int(shortest * LONGER_BY_AT_MOST))
    return [shorten(passages, tokens, landmarks(fixes), count) for passages in both]


def _shows_the_code(side: RunContext, context: str) -> bool:
    marks = landmarks([side.fix])
    return any(code_in(line) in marks for line in context.split("\n"))


def _content(context: str) -> set[str]:
    return set(context.split("\n")) - {GAP, *MASKS}
