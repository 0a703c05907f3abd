"""Any harness's runs as the judge reads them, with the critical passages marked, and `ctxagent judge score`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.passages import Passage, Text, whole
from ctxagent.agent.judge.transcript import call_passage, remark, run_text, with_patch
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.evals.importing.record import Action, LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_runs
from ctxagent.evals.rewardbench.progress import Progress, run_counted
from ctxagent.store.config import Config
from ctxagent.store.judgement import Judgement, ReadingCache
from ctxagent.store.trajectory_file import read_trajectory

_READS = re.compile(r"> (?:view|(?:\w+ )?(?:cd \S+ && )?(?:view|ls|cat(?! [<>])|grep|find|sed -n|nl|head|tail)) ")
_RUNS_CODE = re.compile(r"\b(?:python[\d.]*|pytest|tox|make|npm|node|cargo|go test|runtests)\b")
_SHORTEST_TELLING_LINE = 8


@dataclass(frozen=True)
class TranscribedRun:
    """A run as `text` for the judge. To save memory, `log` no longer holds the steps."""

    log: LoggedRun
    text: Text

    @property
    def folder(self) -> Path:
        return Path(self.log.place).parent

    @property
    def reading(self) -> list[Passage]:
        """The calls that only look at files."""
        return [passage for passage in self.text if _READS.match(passage.text)]


def read_transcribed_runs(paths: Sequence[str], listener: Listener) -> list[TranscribedRun]:
    """Read the runs under `paths`. Of copies of one run, a graded one is kept."""
    runs: dict[str, TranscribedRun] = {}
    skipped = []
    for run in read_runs(paths):
        if isinstance(run, Skipped):
            skipped.append(run)
        elif (digest := run.digest) not in runs or runs[digest].log.resolved is None:
            runs[digest] = TranscribedRun(run, logged_text(run))
            run.steps, run.task = [], run.task or _task_above(Path(run.place))
    first = f"{skipped[0].place}: {skipped[0].reason}" if skipped else ""
    if not runs:
        raise InputError(f"There is no run in {', '.join(paths)}. {first or 'Give the folders of runs or batches'}.")
    if skipped:
        listener(Notice(f"Skipped {len(skipped)} files or rows. The first is {first}."))
    return list(runs.values())


def _task_above(file: Path) -> str:
    """Find the task of a run that lies deep in a batch, as earlier tries and best-of-N attempts do."""
    inside = (each for each in file.resolve().parents if each.parent.name == "attempts")
    return next((each.name for each in inside if (each.parent.parent / "batch.json").is_file()), "")


def by_issue(runs: Sequence[TranscribedRun]) -> list[list[TranscribedRun]]:
    groups: dict[tuple[str, ...], list[TranscribedRun]] = {}
    for run in runs:
        groups.setdefault((run.log.task,) if run.log.task else (run.log.commit, run.log.issue), []).append(run)
    return list(groups.values())


def logged_text(run: LoggedRun) -> Text:
    if run.format == "ctxagent":
        return run_text(read_trajectory(run.place), run.patch)
    return with_patch(_passages(run), run.patch)


def _passages(run: LoggedRun) -> Iterator[Passage]:
    needed = set(map(id, _critical_actions(run)))
    for step in run.steps:
        yield from remark("Agent", step.text)
        for action in step.actions:
            yield call_passage(action.tool, action.arguments, action.output or "", critical=id(action) in needed)
        yield from remark("Harness", step.note)


def _critical_actions(run: LoggedRun) -> Iterator[Action]:
    """Stand in for citations: yield the first sight of each hunk's lines, and the last run of any code."""
    actions = run.actions
    for hunk in run.patch.split("\n@@")[1:]:
        removed, context = (re.findall(rf"(?m)^{sign}(.*)", hunk) for sign in ("-(?!--)", " "))
        line = max((each.strip() for each in removed or context), key=len, default="")
        if len(line) >= _SHORTEST_TELLING_LINE:
            yield from [action for action in actions if line in (action.output or "")][:1]
    yield from [each for each in actions if _RUNS_CODE.search(each.typed) and "_FINAL_OUTPUT" not in each.typed][-1:]


class Judged(NamedTuple):
    runs: list[TranscribedRun]
    judgement: Judgement


async def score_runs(
    paths: Sequence[str], config: Config, listener: Listener, progress: Progress, cache: ReadingCache | None
) -> list[Judged]:
    """Have the judge compare the runs of each issue."""
    groups = by_issue(read_transcribed_runs(paths, listener))
    judgements: dict[int, Judgement] = {}

    async def settle(number: int) -> None:
        runs = groups[number]
        judgements[number] = await judge.answers(whole(runs[0].log.issue), [run.text for run in runs])

    async with open_judge(config, listener, None, cache) as judge:
        await judge.ready()
        await run_counted(range(len(groups)), settle, judge, progress)
    if all(each.failed == len(each.opinions) for each in judgements.values()):
        raise ModelError(judgements[0].problem)
    return [Judged(runs, judgements[number]) for number, runs in enumerate(groups)]
