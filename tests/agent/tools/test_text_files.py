"""`view` and `edit` on files in any encoding, and with characters that look alike."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.tools.arguments import ToolError
from ctxagent.agent.tools.text_files import new_file, numbered_lines, replace

JAPANESE = "# これは温度の表です\nunit = 'C'\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (JAPANESE, "cp932"),
        (JAPANESE, "euc_jp"),
        ("\ufeff" + JAPANESE.replace("\n", "\r\n"), "utf-16-le"),
        ("\ufeff" + JAPANESE, "utf-16-be"),
        ("\ufeff" + JAPANESE, "utf-32-le"),
        ("\ufeff" + JAPANESE, "utf-8"),
        ("# -*- coding: cp1251 -*-\n# градус\nunit = 'C'\n", "cp1251"),
        ("#!/usr/bin/python\n# coding=latin-1\nunit = 'C'\n", "latin-1"),
        ("<?xml version='1.0' encoding='GBK'?>\n<a 温度='C'/>\n", "gbk"),
        ("<html>\n<meta charset=koi8-r>\n'C'\n", "koi8-r"),
        ("open(path, encoding='latin-1')\nunit = 'C'\n", "utf-8"),
    ],
)
def test_a_file_is_shown_and_edited_in_its_own_encoding(text, encoding):
    data = text.encode(encoding)
    assert text.removeprefix("\ufeff").splitlines()[0] in numbered_lines(data, None, None, 1000)[1]
    assert replace(data, "'C'", "'°C'").data == text.replace("'C'", "'°C'").encode(encoding)


@given(st.text("温度表能角éü°", min_size=1, max_size=6), st.sampled_from(["cp932", "gbk", "big5", "cp437"]), st.data())
def test_an_edit_is_right_in_the_files_encoding_or_is_refused(word, encoding, data):
    original = f"a = '{word}x'\nunit = 'C'\n".encode(encoding, errors="ignore")
    old = data.draw(st.sampled_from(["'C'", "\\", "x'", "p", "unit"]))
    new = data.draw(st.sampled_from(["'°C'", "plain"]))
    try:
        edited = replace(original, old, new, everywhere=True).data
    except ToolError:
        return
    try:
        encoding = original.decode() and "utf-8"
    except UnicodeDecodeError:
        assert new == "plain"
    assert edited.decode(encoding) == original.decode(encoding).replace(old, new)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# 温度\nunit = 'C'\n".encode("gbk"), "nothing in it says which encoding"),
        (b"# coding: ascii\nunit = 'C'\n", "ascii, which cannot hold '°'"),
        ("unit = 'C'\n".encode("utf-16-le"), "binary file"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(data, message):
    with pytest.raises(ToolError, match=message):
        replace(data, "C", "°C")


def test_a_new_file_has_the_encoding_that_it_declares():
    assert new_file("# coding: latin-1\n°") == b"# coding: latin-1\n\xb0" and new_file("°") == "°".encode()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("label = 'about\u00a020 km'", "U+00A0 NO-BREAK SPACE where you wrote U+0020 SPACE"),
        ("label = \u2018about 20 km'", "U+2018 LEFT SINGLE QUOTATION MARK where you wrote U+0027 APOSTROPHE"),
        ("label = 'ab\u200bout 20 km'", "U+200B ZERO WIDTH SPACE where you wrote nothing"),
        ("label = '\u0430bout 20 km'", "U+0430 CYRILLIC SMALL LETTER A"),
        ("label\t= 'about 20 km'", "U+0009 TAB"),
        ("x;" * 900 + "label = 'about\u202f20 km'", "U+202F NARROW NO-BREAK SPACE"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_character_that_looks_like_another_is_named(line, named):
    with pytest.raises(ToolError) as refusal:
        replace(f"first = 1\n{line}\n".encode(), "label = 'about 20 km'", "x")
    assert named in str(refusal.value)


def test_a_long_line_can_be_read_to_its_end():
    line = "".join(f"{number}," for number in range(8000))
    shown = numbered_lines(f"{line}\n".encode(), None, None, 4000)[1]
    read = ""
    while "go on with start=1, column=" in shown:
        read += shown.split(" [... ")[0].split()[-1]
        column = int(shown.rpartition("column=")[2].split()[0])
        shown = numbered_lines(f"{line}\n".encode(), 1, 1, 4000, (1, column))[1]
        assert len(shown) <= 4000
    assert read + shown.split()[-1] == line
