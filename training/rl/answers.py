"""The paper's reward for the reply to a visual question: 0.9 for a right answer, and 0.1 for its form."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from ctxagent.common.extras import optional
from ctxagent.evals.probe.visual_rows import last_boxed
from ctxagent.training.recipe import ReplyForm

INSTRUCTIONS: dict[ReplyForm, str] = {
    "reasoned": "Think step by step between <think> and </think>. Then give the final answer in \\boxed{}.",
    "short": "Give a very brief answer.",
}

_FORMAT_WEIGHT = 0.1
_LONGEST_FORMULA = 200
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_MATHEMATICS = re.compile(r"[\d\\]")
_RANGE_OR_TIME = re.compile(r"\d\s*[-\u2013:]\s*\d+(?![\d.]*[a-z\\^])")
_UNIT = re.compile(r"(?<=[\d}]) +([A-Za-z]+?)s?$")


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
    return Marks(float(any(is_same(answer, each) for each in _spellings(right))), float(has_form))


def final_answer(reply: str) -> str:
    """In the last <answer> tags, else in the last box, else all that follows the thinking."""
    before, closing, _ = reply.rpartition("</answer>")
    if closing and "<answer>" in before:
        tagged = before.rpartition("<answer>")[2]
        return last_boxed(tagged) or tagged
    _, closing, after = reply.rpartition("</think>")
    return last_boxed(reply) or (after if closing else "")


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
    # As formulas, 18-24 would equal 25-31, and 5 kg would equal 5 g.
    if _RANGE_OR_TIME.search(theirs) and not re.search(r"[\\^=(]", theirs):
        return _tight(ours) == _tight(theirs)
    if len({unit[1].casefold() for text in (ours, theirs) if (unit := _UNIT.search(text))}) > 1:
        return False
    # As formulas, words would be products of letters, and so equal to their anagrams.
    if max(len(ours), len(theirs)) > _LONGEST_FORMULA or not all(map(_MATHEMATICS.search, (ours, theirs))):
        return False
    checker = optional("math_verify", "train")
    formulas = [checker.parse(f"\\boxed{{{text}}}", [checker.LatexExtractionConfig()]) for text in (theirs, ours)]
    return bool(checker.verify(*formulas))


def _spellings(right: Sequence[str]) -> list[str]:
    """A choice may come with its text, as in `B. Vitamin C`. A text that is a letter would name another choice."""
    if len(right) != 2 or not re.fullmatch("[A-Z]", letter := right[0]):
        return list(right)
    whole = [form.format(letter, right[1]) for form in ("{}. {}", "{}) {}", "({}) {}", "{}: {}")]
    return [letter, *whole, *([] if re.fullmatch("[A-Za-z]", right[1]) else right[1:])]


def _tight(text: str) -> str:
    return text.casefold().replace(" ", "").replace("\u2013", "-")


def _bare(text: str) -> str:
    words = re.sub(r"\\text(?:bf|rm)?\{([^{}]*)\}", r"\1", text)
    return " ".join(words.split()).lstrip(" *$`'\"").rstrip(" *$`'\".")
