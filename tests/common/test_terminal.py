import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.common.terminal import plain_text
from ctxagent.sandbox.output import BoundedOutput, shorten

PIECES = ["a", "é", "word ", "\n", "\r", "\r\n", "\b", "\x1b", "[", "\x1b[31m", "\x1b[K", "\x1b[2A", "\x1b]0;t\x07"]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1m\x1b[31mE   assert -1 == 5\x1b[0m\n", "E   assert -1 == 5\n"),
        ("a \x1b[01;31m\x1b[Kmatch\x1b[m\x1b[K b", "a match b"),
        ("\x1b[38:2::1:2:3mx\x1b(B\x1b[m\x0f\x07", "x"),
        ("\x1b]8;;https://example.test\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07.", "link ."),
        ("Downloading 10%\rDownloading 99%\rdone\n", "done\n"),
        ("one\r\ntwo\r\r\nlast\r", "one\ntwo\nlast"),
        ("working |\b/\b-\bok", "working ok"),
        ("\x1b[?25la 0%\nb 0%\n\x1b[2A\x1b[2Ka 9%\n\x1b[2Kb 9%\n\x1b[?25h", "a 9%\nb 9%\n"),
        ("kept\nx\ny\x1b[1A\x1b[1G\x1b[Jz", "kept\nz"),
        ("an error\n\x1b[2J\x1b[3J\x1b[Hagain", "an error\nagain"),
        ("a\tb\x0c\n\x1b", "a\tb\x0c\n"),
    ],
)
def test_output_reads_as_on_a_terminal(written, shown):
    assert plain_text(written) == shown


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.integers(1, 9))
def test_no_escape_is_left_however_the_output_arrives(text, size):
    output, data = BoundedOutput(10_000), text.encode()
    for start in range(0, len(data), size):
        output.add(data[start : start + size])
    assert output.text() == plain_text(text) == plain_text(output.text())
    assert not set(output.text()) & set("\x1b\r\b\x07")


def test_frames_that_were_drawn_over_use_none_of_the_limit():
    output = BoundedOutput(500)
    for number in range(5000):
        output.add(f"\r\x1b[32m{number} of 5000\x1b[0m".encode())
    assert output.text() == "4999 of 5000"


@given(st.lists(st.text("ab", min_size=1, max_size=80), min_size=1, max_size=40), st.integers(100, 400))
def test_the_lines_that_are_said_to_be_missing_are_all_that_is_missing(lines, limit):
    text, missing = shorten("\n".join(lines), limit)
    shown = text.split("\n")
    if not missing:
        assert shown == lines
        return
    before, after = lines[: missing.start - 1], lines[missing.stop - 1 :]
    assert shown[: len(before)] == before and shown[len(shown) - len(after) :] == after
    assert len(shown) - len(before) - len(after) in (1, 2, 3)  # The mark, and parts of the lines beside it.
