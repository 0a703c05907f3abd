"""A teacher for where no strong model is at hand. It quotes the critical passages, and gives the known grade."""

import re

from ctxagent.agent.judge.passages import Text, joined
from ctxagent.agent.judge.verdicts import defused
from ctxagent.common.text import shortened
from ctxagent.evals.rewardbench.metrics import words

NAME = "rules"

_OUTCOME = re.compile(r"\b(?:proven|passed|failed|error|ok|exit code|returncode)\b", re.IGNORECASE)


def judgement_by_rule(task: Text, answer: Text, gold: str, grade: float) -> str:
    """Write a judgement that quotes a run's last outcome before the patch, or else the clue most like `gold`."""
    outcomes = [line for line in joined(answer[:-1]).split("\n") if _OUTCOME.search(line)]
    sentences, wanted = re.split(r"\n|(?<=[.!?]) ", joined(task)), set(words(gold))
    line = outcomes[-1] if outcomes else max(sentences, key=lambda sentence: len(wanted.intersection(words(sentence))))
    verdict = "right" if grade > 0.8 else "wrong" if grade < 0.3 else "partly right"
    quote = defused(shortened(line.strip(), 120))
    return f'[Analysis]\nIt shows "{quote}". The answer is {verdict}.\n[Score: {1 + round(8 * grade)}]'
