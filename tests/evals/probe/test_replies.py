"""Reading the letter out of a reply."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.probe.replies import answer_from_logits, chosen_letter

PLAIN = [
    "A",
    " **A**.\n",
    "(A)",
    "Context A",
    "A. Context B lacks the line.",
    "A\n\nContext B lacks the line.",
    "Context A supports the answer, as B never sets it.",
    "<think>The answer is B.</think>\nA",
    "**Context B**\nIt lacks the line.\n**Context A**\nIt has it.\n\nA",
    "B lacks the line, so the answer is A.",
    "Final answer: **A**",
    r"$\boxed{A}$",
    "[[A]]",
]
UNCLEAR = [
    "",
    "A or B",
    "A\nB",
    "A context cannot tell us that.",
    "The answer is A or B.",
    "The answer is a patch.",
    "The answer is A, B or neither.",
    "Answer: A\nOn reflection, the answer is B.",
    "A. The first context.\nB. The second context.",
    "**Context A**\nIt lacks the line, and so does the other.",
    "Context A does not support the answer.",
    "<think>The answer is A.",
    "C",
]
MIRROR = str.maketrans("AB", "BA")


@pytest.mark.parametrize("reply", PLAIN)
def test_a_plain_choice_is_read(reply):
    assert (chosen_letter(reply), chosen_letter(reply.translate(MIRROR))) == ("A", "B")


@pytest.mark.parametrize("reply", UNCLEAR)
def test_nothing_is_guessed(reply):
    assert chosen_letter(reply) == "unparsed"


def test_a_reply_that_was_cut_short_does_not_end_in_its_choice():
    assert chosen_letter("Let me look.\nContext A", cut_short=True) == "unparsed"
    assert chosen_letter("B\nBecause context A", cut_short=True) == "B"


@given(st.lists(st.sampled_from(["A", "B", "Context ", "answer is ", "\n", ". ", " or ", "*", "(", ")", "</think>"])))
def test_neither_letter_is_favoured(parts):
    reply = "".join(parts)
    assert chosen_letter(reply.translate(MIRROR)) == chosen_letter(reply).translate(MIRROR)


@pytest.mark.parametrize(
    ("a", "b", "choice", "margin"),
    [
        (1, 3, "B", -2),
        (2, 2, "tie", 0),
        (-9, None, "A", None),
        (None, None, "unparsed", None),
        (math.nan, 1, "unparsed", None),
    ],
)
def test_logits(a, b, choice, margin):
    answer = answer_from_logits(a, b, None)
    assert (answer.choice, answer.margin) == (choice, margin)
