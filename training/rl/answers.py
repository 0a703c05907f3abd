"""Finding the answer in a reply to a visual question, and comparing it with the right one."""

import re
from collections.abc import Sequence
from decimal import Decimal

from ctxagent.common.extras import optional
from ctxagent.evals.probe.visual_rows import last_boxed

_LONGEST_FORMULA = 200
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_MATHEMATICS = re.compile(r"[\d\\]")
_RANGE_OR_TIME = re.compile(r"\d\s*[-\u2013:]\s*\d+(?![\d.]*[a-z\\^])")
_UNIT = re.compile(r"(?<=[\d}]) +([A-Za-z]+?)s?$")


def is_right(answer: str, right: Sequence[str]) -> bool:
    """Whether `answer` is any of the `right` ones."""
    return any(is_same(answer, each) for each in _spellings(right))


def final_answer(reply: str) -> str:
    """Take the answer from the last <answer> tags, else from the last box, else from after the thinking."""
    before, closing, _ = reply.rpartition("</answer>")
    if closing and "<answer>" in before:
        tagged = before.rpartition("<answer>")[2]
        return last_boxed(tagged) or tagged
    _, closing, after = reply.rpartition("</think>")
    return last_boxed(reply) or (after if closing else "")


def is_same(answer: str, right: str) -> bool:
    """Whether two answers mean the same.

    Case, quotes and a full stop do not count, nor how a number or formula is written. `B. Oslo` is the choice B.
    """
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
    """List the ways to give a right answer.

    A choice may come with its text, as in `B. Vitamin C`. A text that is a letter would name another choice.
    """
    if len(right) != 2 or not re.fullmatch("[A-Z]", letter := right[0]):
        return list(right)
    whole = [form.format(letter, right[1]) for form in ("{}. {}", "{}) {}", "({}) {}", "{}: {}")]
    return [letter, *whole, *([] if re.fullmatch("[A-Za-z]", right[1]) else right[1:])]


def _tight(text: str) -> str:
    return text.casefold().replace(" ", "").replace("\u2013", "-")


def _bare(text: str) -> str:
    words = re.sub(r"\\text(?:bf|rm)?\{([^{}]*)\}", r"\1", text)
    return " ".join(words.split()).lstrip(" *$`'\"").rstrip(" *$`'\".")
