"""The paper's reward for the reply to a visual question: 0.9 for a right answer, and 0.1 for its form."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from ctxagent.evals.extras import optional
from ctxagent.training.recipe import ReplyForm

INSTRUCTIONS: dict[ReplyForm, str] = {
    "reasoned": "Think step by step between <think> and </think>. Then give the final answer in \\boxed{}.",
    "short": "Give a very brief answer.",
}

_FORMAT_WEIGHT = 0.1
_LONGEST_FORMULA = 200
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_MATHEMATICS = re.compile(r"[\d\\]")


class Marks(NamedTuple):
    accuracy: float
    format: float

    @property
    def reward(self) -> float:
        return (1 - _FORMAT_WEIGHT) * self.accuracy + _FORMAT_WEIGHT * self.format


def marked(reply: str, right: Sequence[str], form: ReplyForm, *, cut_short: bool) -> Marks:
    """A `reasoned` reply has its form if it ends its thinking. A `short` one is the answer alone, on one line."""
    if form == "reasoned":
        answer, has_form = final_answer(reply), "</think>" in reply
    else:
        answer, has_form = reply, not cut_short and len(reply.strip().splitlines()) == 1
    return Marks(float(any(is_same(answer, each) for each in right)), float(has_form))


def final_answer(reply: str) -> str:
    """In the last <answer> tags, else in the last box, else all that follows the thinking."""
    before, closing, _ = reply.rpartition("</answer>")
    if closing and "<answer>" in before:
        tagged = before.rpartition("<answer>")[2]
        return _boxed(tagged) or tagged
    _, closing, after = reply.rpartition("</think>")
    return _boxed(reply) or (after if closing else "")


def is_same(answer: str, right: str) -> bool:
    """Case, quotes and a full stop do not count, nor how a number or formula is written. `B. Oslo` is the choice B."""
    ours, theirs = _bare(answer), _bare(right)
    if not ours or ours.casefold() == theirs.casefold():
        return bool(ours)
    if re.fullmatch("[A-Z]", theirs):
        choices = re.findall(r"(?:^|[\s(])([A-Z])(?:[.):]|$)", ours)
        return choices[:1] == [theirs] == choices[-1:] and ours.lstrip("(").startswith(theirs)
    if _NUMBER.fullmatch(ours) and _NUMBER.fullmatch(theirs):
        return Decimal(ours.replace(",", "")) == Decimal(theirs.replace(",", ""))
    # As formulas, words would be products of letters, and so equal to their anagrams.
    if max(len(ours), len(theirs)) > _LONGEST_FORMULA or not all(map(_MATHEMATICS.search, (ours, theirs))):
        return False
    checker = optional("math_verify", "train")
    formulas = [checker.parse(f"\\boxed{{{text}}}", [checker.LatexExtractionConfig()]) for text in (theirs, ours)]
    return bool(checker.verify(*formulas))


def _boxed(text: str) -> str:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if opening else ""):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return rest[: brace.start()]
    return ""


def _bare(text: str) -> str:
    words = re.sub(r"\\text(?:bf|rm)?\{([^{}]*)\}", r"\1", text)
    return " ".join(words.split()).lstrip(" *$`'\"").rstrip(" *$`'\".")
