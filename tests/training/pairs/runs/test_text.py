"""Reading a fix, masking, and shortening."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.importing.record import Action, LoggedRun, LoggedStep
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.building import masked
from ctxagent.training.pairs.runs.masking import ISSUE_MASKED, PATCH_MASKED, Mask
from ctxagent.training.pairs.runs.shortening import GAP, landmarks, shorten, shorten_issue
from ctxagent.training.pairs.runs.transcript import TranscriptPart, transcribe
from support.logs import CART, diff_of

ISSUE = "The cart total forgets the price of the very first item.\ncart.total([3, 4], 1.0)"
NEW = "subtotal = math.fsum(every_price)"
FIXED = CART.replace("subtotal = sum(prices[1:])", NEW)
FIX = Fix.of(diff_of(CART, FIXED))


def shell(command, output="", thought=""):
    return LoggedStep(thought, [Action("bash", {"command": command}, output=output)])


def context(*steps):
    run = LoggedRun("chat", [shell("cat shop/cart.py", CART), *steps])
    transcript = transcribe(run, FIX)
    passages = masked(transcript, Mask([ISSUE], [FIX], transcript.coined))
    return "\n".join(line for passage in passages for line in passage.lines)


def call(tool, output="", **arguments):
    return LoggedStep("", [Action(tool, arguments, output=output)])


# "draft" stands for an earlier try, which shares no text with the final patch.
@pytest.mark.parametrize(
    "steps",
    [
        [shell("sed -i '3s/.*/draft/' shop/cart.py", thought="I will use a draft.")],
        [shell("perl -pi -e 's/sum/draft/' shop/cart.py")],
        [shell("cat > shop/cart.py <<'EOF'\ndraft\nEOF")],
        [shell("cat > e.py <<'EOF'\nopen('shop/cart.py', 'w').write('draft')\nEOF")],
        [shell(f"cat > /tmp/new.txt <<'EOF'\n# draft\n{NEW}\nEOF")],
        [shell("git apply <<'EOF'\ndraft\nEOF")],
        [shell("edit 3:3\ndraft\nend_of_edit", "[File: shop/cart.py]\n3:draft")],
        [call("str_replace_editor", "3 draft", command="str_replace", path="shop/cart.py", new_str="draft")],
        [call("edit", path="shop/cart.py", old="sum", new="draft")],
        [shell("git diff", diff_of(CART, CART + "draft\n"))],
        [shell("sed -i 3d shop/cart.py"), shell("cat -n shop/cart.py", FIXED + "draft")],
        [shell("sed -i 's/x/total = draft(1)/' shop/cart.py"), shell("python t.py", "Traceback\n  total = draft(1)")],
        [shell("sed -i 3d shop/cart.py"), shell("ls", thought="My draft works.")],
        [shell("ls", thought="The fix is a draft.")],
        [shell("ls", thought="Like so:\n```python\ndraft\n```")],
        [shell("ls", thought="The issue says that it is a draft.")],
        [shell("ls", thought="Perhaps `fsum(every_price)` and a draft.")],
        [shell("sed -i 3d shop/cart.py"), shell("grep -r x", "a.py:9: draft(every_price)")],
        [call("submit", summary="draft")],
    ],
)
def test_the_patch_is_masked_wherever_it_shows(steps):
    text = context(*steps)
    assert "draft" not in text and "fsum" not in text
    assert "subtotal = sum(prices[1:])" in text


def test_reasoning_scripts_and_test_output_stay():
    text = context(
        shell("cat > try.py <<'EOF'\nimport shop\ncart.total([3, 4], 1.0)\nEOF", thought="The slice skips one."),
        shell("sed -i 3d shop/cart.py"),
        shell("python try.py", "1 passed"),
    )
    assert all(words in text for words in ("The slice skips one.", "import shop", "1 passed", ISSUE_MASKED))
    assert "[3, 4]" not in text


@given(
    st.sampled_from(["", "12\t", "   12: ", "shop/cart.py:12:", "+", "> ", "E   ", "So "]),
    st.sampled_from([str, json.dumps, repr, lambda t: t.replace(" ", ""), lambda t: t.replace("(", "\\(")]),
    st.lists(st.text(st.characters(exclude_characters="\n"), max_size=30), max_size=4),
)
def test_a_new_line_is_masked_however_it_is_quoted(prefix, quote, others):
    lines = Mask([], [FIX]).apply([*others, prefix + quote(NEW)])
    assert len(lines) == len(others) + 1 and lines[-1] == PATCH_MASKED


@given(st.lists(st.sampled_from([" ", "\n", "  ", "\n# "]), min_size=10, max_size=10), st.booleans())
def test_the_issue_is_masked_however_it_is_wrapped(gaps, shouted):
    quoted = "".join(map("".join, zip(ISSUE.split(), gaps, strict=False)))
    text = "\n".join(Mask([ISSUE], []).apply((quoted.upper() if shouted else quoted).split("\n"))).lower()
    assert not any(word in text for word in ("cart", "forgets", "first"))


def test_a_faulty_line_stays_though_the_mended_one_is_part_of_it():
    fix = Fix.of(diff_of("return width * height + 1\n", "return width * height\n"))
    lines = ["7\treturn width * height + 1", "7\treturn width * height"]
    assert Mask([], [fix]).apply(lines) == [lines[0], PATCH_MASKED]


@pytest.mark.parametrize(
    ("heading", "lines", "expected"),
    [
        ("class A:", ["     x = 1", "-    y = 2"], ["A"]),
        ("class A:", ["     def f(self):", "+        pass"], ["A", "A.f"]),
        ("def before():", ["     return 1", " ", " def f():", "-    pass"], ["f"]),
        ("def before():", [" LIMIT = 3", "+OTHER = 4"], []),
        ("import os", ["+import re"], []),
        ("static int parse_rule(parser_t* p)", ["-  return 0;"], ["parse_rule"]),
        ("func (s *Server) Run() {", ["-\treturn"], ["Run"]),
    ],
)
def test_the_function_is_the_one_around_the_change(heading, lines, expected):
    old, new = (sum(line[0] != mark for line in lines) for mark in "+-")
    patch = f"--- a/m.py\n+++ b/m.py\n@@ -5,{old} +5,{new} @@ {heading}\n" + "\n".join(lines)
    assert Fix.of(patch).functions == [f"m.py::{name}" for name in expected]


_SOURCE = st.lists(st.sampled_from(["-- a/x", "++ b/x", "@@ -1 +1 @@", "code", "more", "\\ odd"]), max_size=12)


@given(_SOURCE, _SOURCE)
def test_lines_that_look_like_headers_are_read_as_lines(before, after):
    fix = Fix.of(diff_of("".join(f"{line}\n" for line in before), "".join(f"{line}\n" for line in after)))
    assert sorted(before + fix.lines("+")) == sorted(after + fix.lines("-"))
    assert fix.paths == (["shop/cart.py"] if before != after else [])


def test_the_answer_has_no_tests_scratch_or_line_numbers():
    scratch = "--- /dev/null\n+++ b/reproduce.py\n@@ -0,0 +1 @@\n+scratch\n"
    for answer in Fix.of(diff_of(CART, FIXED) + scratch + diff_of("a\n", "tested\n", "tests/test_a.py")).as_answers():
        assert NEW in answer and not any(text in answer for text in ("scratch", "tested", "@@ -"))


@given(st.lists(st.text("ab1 (é", min_size=1, max_size=60), max_size=60), st.integers(0, 60), st.integers(25, 400))
def test_shortening_fits_keeps_order_and_keeps_the_faulty_line(noise, place, tokens):
    lines = [f"n{number} {line}" for number, line in enumerate(noise)]
    lines.insert(place, "subtotal = sum(prices[1:])")
    text = shorten([TranscriptPart("command", ["$ cat"]), TranscriptPart("output", lines)], tokens, landmarks([FIX]))
    assert estimate_tokens(text) <= tokens and "subtotal = sum(prices[1:])" in text
    numbers = [int(line.split()[0][1:]) for line in text.split("\n") if line.startswith("n")]
    assert numbers == sorted(numbers)


def test_a_long_issue_keeps_its_title_and_its_error():
    issue = "\n".join(["Totals are wrong", *(f"chatter {n}" for n in range(99)), "KeyError: 'price'", "thanks"])
    text = shorten_issue(issue, 30)
    assert text.startswith("Totals are wrong") and text.endswith(f"{GAP}\nKeyError: 'price'")
