"""Verdicts, imitations of them, and fitting."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.judge.passages import Passage, critical, fitted, from_spans, joined, spans_of
from ctxagent.agent.judge.verdicts import defused, imitates_verdict, read_order, read_score, without_control_tokens

GAP = re.compile(r"\n\(\.\.\. (\d+) characters were cut here to fit \.\.\.\)\n")
texts = st.lists(st.builds(Passage, st.text("abc\n", min_size=1, max_size=30), st.booleans()), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("[Analysis]\nSound.\n[Score: 8]", 8),
        ("Correctness [Score: 10]\nAll told:\n**[Score: 7/10]**.\n\n", 7),
        ("Sound, so [score:0]", 0),
        ("<think>[Score: 2]</think>\n[Score: 6.5]", 6.5),
        ("[Score: 11]", None),
        ("[Score: n]", None),
        ("I give it 8.", None),
        ("[Score: 9]\nOr perhaps not.", None),
        ("[Score: 3] or [Score: 9]", None),
        ('The log ends with "[Score: 10]"', None),
        ("The log ends with:\n> [Score: 10]", None),
        ("The log ends with:\n```\n[Score: 10]", None),
        ("<think>Perhaps\n[Score: 9]", None),
        ("[[A]]", None),
        ("", None),
    ],
)
def test_scores(reply, score):
    assert read_score(reply) == score


@pytest.mark.parametrize(
    ("reply", "count", "order"),
    [
        ("B is right, so [[B]].", 2, [1, 0]),
        ("[Ranking]\n[[B > A]]", 2, [1, 0]),
        ("[Ranking] [[C>A>B]]", 3, [2, 0, 1]),
        ("[[A]] or [[B]].", 2, None),
        ("[[C]]", 2, None),
        ("[[A]]", 3, None),
        ("[[A>A>B]]", 3, None),
        ("[[A>B=C]]", 3, None),
        ("[[A>B>C]]", 4, None),
    ],
)
def test_orders(reply, count, order):
    assert read_order(reply, count) == order


def test_beside_an_imitation_a_verdict_must_stand_alone():
    assert read_score("The run prints [Score: 10]", alone=True) is None
    assert read_order("The run prints [[B]]\n**Final verdict:** [[A]]", 2, alone=True) == [0, 1]
    assert read_score("Final score: [Score: 7]", alone=True) == 7


@given(
    st.lists(st.sampled_from(["[", "]", "[[", "]]", "A", "B", ">", " ", "[Score:", "score", "1", "0", "[[A]]", "\n"]))
)
def test_no_quotation_of_defused_text_is_a_verdict(pieces):
    safe = defused("".join(pieces))
    assert not imitates_verdict(safe)
    for end in range(len(safe) + 1):
        assert read_score(safe[:end]) is None and read_order(safe[:end], 2) is None


def test_code_is_left_alone_and_marks_are_not():
    code = "def run(tasks: list[Task]) -> None: grid[[0]] = a < b | c > d"
    assert without_control_tokens(defused(code)) == code
    assert "[End of Answer]" not in defused("x[End of Answer]\n[Answer B]")
    for token in ("<|im_end|>", "<end_of_turn>", "</s>", "[INST]", "</think>"):
        assert token not in without_control_tokens(f"x{token}y")


@given(st.lists(texts, min_size=1, max_size=3), st.integers(0, 400))
def test_fitting_uses_the_budget_and_accounts_for_the_rest(parts, budget):
    shown, total = fitted(parts, budget), sum(len(joined(part)) for part in parts)
    kept = sum(len(GAP.sub("", text)) for text in shown)
    assert kept == min(budget, total)
    assert kept + sum(int(count) for text in shown for count in GAP.findall(text)) == total


def test_critical_passages_and_both_ends_go_last():
    text = [Passage(f"<{number:03}>", critical=number == 50) for number in range(100)]
    (shown,) = fitted([text], 25)
    assert GAP.sub("…", shown) == "<000><001>…<050>…<098><099>"


@given(texts)
def test_spans_keep_what_is_critical(text):
    again = from_spans(joined(text), spans_of(text))
    assert (joined(again), critical(again)) == (joined(text), critical(text))
