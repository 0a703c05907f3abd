"""Items from graded runs: one that resolved a task, against one that did not."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ctxagent.agent.judge.passages import Passage, critical, whole
from ctxagent.evals.rewardbench.lengths import SHORT, WHOLE, LengthFitter, bucket_of
from ctxagent.evals.rewardbench.rows import GradedAnswer, make_row
from ctxagent.evals.rewardbench.runs import TranscribedRun, by_issue
from ctxagent.store.judge_data import Row
from ctxagent.store.pair import Split

_REPLY_ID = re.compile(r"(?m)^\[o\d+\] ")


class RunPairs:
    """Pairs each task's resolved and unresolved runs, none twice. A failure without a patch is too easy."""

    def __init__(self, runs: Sequence[TranscribedRun], split_of: Callable[[TranscribedRun], Split], seed: int) -> None:
        self._split_of, self._seed = split_of, seed
        self.pairs: list[tuple[TranscribedRun, TranscribedRun]] = []
        for group in by_issue([run for run in runs if run.log.patch]):
            good, bad = ([run for run in group if run.log.resolved is verdict] for verdict in (True, False))
            self.pairs += zip(good, bad, strict=False)
        random.Random(seed).shuffle(self.pairs)
        # Other tasks' test output would contradict the run's own, so padding only reads. It never crosses a split.
        self._pools: dict[tuple[Split, bool], dict[Passage, str]] = {}
        for run in runs:
            pool = self._pools.setdefault((split_of(run), run.log.evaluation), {})
            pool |= {Passage(_REPLY_ID.sub("", passage.text, count=1)): run.log.task for passage in run.reading}

    def rows(self, length: str, fitter: LengthFitter, left_out: Counter[str]) -> Iterator[Row]:
        for number, (good, bad) in enumerate(self.pairs):
            log, split, task = good.log, self._split_of(good), whole(good.log.issue)
            texts = [critical(run.text) if length == SHORT else run.text for run in (good, bad)]
            if length not in (SHORT, WHOLE):
                pool = [passage for passage, owner in self._pools[split, log.evaluation].items() if owner != log.task]
                chance = random.Random(f"{self._seed} {log.task} {length}")
                texts = [fitter.padded(text, task, length, pool, chance) or [] for text in texts]
            if not all(texts):
                left_out[f"pairs of runs too long for {length}, or with too little to pad them"] += 1
                continue
            name = bucket_of(max(fitter.tokens(task, text) for text in texts)) if length == WHOLE else length
            yield make_row(
                task,
                [GradedAnswer(texts[0], 1, "resolved"), GradedAnswer(texts[1], 0, "unresolved")],
                ranking=False,
                length=name,
                id=f"{log.task}/{number}/{length}",
                subset="Code",
                source="runs",
                subtype="same" if log.model == bad.log.model else "diff",
                split=split,
                evaluation=log.evaluation,
                gold=log.patch,
            )
