import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.training.rl.answers import final_answer, is_same
from ctxagent.training.rl.reward import visual_reward


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("<think>6 times 7</think> It is \\boxed{42}.", 1),
        ("6 times 7</think>\n\n42", 1),
        ("<think>\\boxed{41}? No.</think><answer>\\boxed{42}</answer>", 1),
        ("\\boxed{42}", 0.9),
        ("<think>42</think> \\boxed{41}", 0.1),
        ("<think>42</think> \\boxed{41, 42, 43}", 0.1),
        ("<think>It is 42, or perhaps", 0),
        ("42", 0),
    ],
)
def test_the_reward_is_nine_tenths_accuracy_and_one_tenth_form(reply, reward):
    assert visual_reward(reply, ["42"], "reasoned", cut_short=False).value == pytest.approx(reward)


@pytest.mark.parametrize(
    ("reply", "cut_short", "marks"),
    [
        (" Oslo.", False, (1, 1)),
        ("B", False, (1, 1)),
        ("Rome", False, (0, 1)),
        ("Oslo", True, (1, 0)),
        ("", False, (0, 0)),
    ],
)
def test_a_short_reply_is_the_answer_alone(reply, cut_short, marks):
    scores = visual_reward(reply, ["B", "Oslo"], "short", cut_short=cut_short).scores
    assert (scores["accuracy"], scores["format"]) == marks


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("1,200.0", "1200"),
        ("0.5", "\\frac{1}{2}"),
        ("$2\\sqrt{2}$", "\\sqrt{8}"),
        ("\\text{Birch}", "birch"),
        ("(B) Oslo", "B"),
        ("18 \u2013 24", "18-24"),
        ("5", "5 kg"),
        ("-2x + 1", "1-2x"),
    ],
)
def test_one_answer_in_two_spellings(answer, right):
    assert is_same(answer, right)


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("-5", "5"),
        (".5", "5"),
        ("dog", "god"),
        ("Because", "B"),
        ("A. or B.", "A"),
        ("A cat", "A"),
        ("5 or 6", "5"),
        ("2019-2020", "2020-2021"),
        ("-7", "18-25"),
        ("10:30", "1:3"),
        ("5 kg", "5 g"),
        ("2 years", "2 days"),
        ("", ""),
    ],
)
def test_answers_that_only_look_alike(answer, right):
    assert not is_same(answer, right)


def test_a_choices_text_may_hold_a_letter_or_be_one():
    assert visual_reward("B. Vitamin C", ["B", "Vitamin C"], "short", cut_short=False).scores["accuracy"]
    assert [
        visual_reward(reply, ["C", "B"], "short", cut_short=False).scores["accuracy"] for reply in ("C", "C. B", "B")
    ] == [1, 1, 0]


@given(st.lists(st.sampled_from(["\\boxed{", "{", "}", "<answer>", "</answer>", "</think>", "x"])).map("".join))
def test_the_last_box_is_found_after_any_thinking(thinking):
    assert final_answer(thinking) in thinking
    assert final_answer(f"{thinking}<answer>\\boxed{{\\frac{{1}}{{2}}}}</answer>") == "\\frac{1}{2}"
