"""From what a model gave to the letter that it chose. What is not plain is `unparsed`, and never guessed."""

import math
import re

from ctxagent.store.probe import Answer, Choice

_NAME = r"(?:(?i:context|image|option)\s+)?\(?([AB])\)?"
_STATED = re.compile(
    rf"(?i:\b(?:answer|choice|letter)(?: is:?|\s*:))\s*{_NAME}"
    r"(?=[.,;!]|[ \t]*(?:\n|$)|\s+(?:because|since)\b)(?!, ?[AB]\b)"
    r"|\\boxed\{(?:\\text\{)?([AB])\}|\[\[([AB])\]\]|<answer>\s*([AB])\s*</answer>"
)
_ALONE = re.compile(rf"[\s#>\[\"']*{_NAME}[\s.!\]\"']*")
_OPENING = re.compile(rf"\s*(?:\(?([AB])(?:[.)]|, because| [-\u2013\u2014]) |{_NAME} (?:best )?supports the answer)")


def answer_from_logits(a: float | None, b: float | None, prompt_tokens: int | None) -> Answer:
    """Choose the letter with the higher logit. One that is not among the likeliest tokens is None, and loses."""
    first, second = (-math.inf if logit is None else logit for logit in (a, b))
    margin = first - second
    choice: Choice = "A" if margin > 0 else "B" if margin < 0 else "tie" if margin == 0 else "unparsed"
    known = margin if math.isfinite(margin) else None
    return Answer(choice=choice, method="logits", margin=known, prompt_tokens=prompt_tokens)


def chosen_letter(reply: str, *, cut_short: bool = False) -> Choice:
    """Read the letter from a reply: a stated answer, else a lone letter on the last line, else one that opens it."""
    text = re.sub(r"[*`$_]", "", reply.rpartition("</think>")[2].partition("<think>")[0])
    if cut_short:  # Its last line may have gone on to say anything.
        text = text.rpartition("\n")[0]
    lines = [line for line in text.split("\n") if line.strip()]
    alone = [found and found[1] for found in map(_ALONE.fullmatch, lines)]
    letters = {"".join(groups) for groups in _STATED.findall(text)}
    if not letters and alone and alone[-1] and not cut_short:
        # Lone letters on the last two lines are a list of the options.
        letters = set(filter(None, alone[-2:]))
    if not letters and lines:
        openings = [letter or _opening(line) for letter, line in zip(alone, lines, strict=True)]
        is_heading = bool(alone[0]) and not _is_bare_letter(lines[0])
        letters = set(filter(None, openings)) if openings[0] and not is_heading else set()
    return "A" if letters == {"A"} else "B" if letters == {"B"} else "unparsed"


def _opening(line: str) -> str | None:
    found = _OPENING.match(line)
    return (found[1] or found[2]) if found else None


def _is_bare_letter(line: str) -> bool:
    return len(re.sub(r"\W", "", line)) == 1
