import pytest

from support.command import ctxagent


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ve", ["verify"]),
        ("eval s", ["swebench"]),
        ("solve --sandbox b", ["bubblewrap"]),
        ("nightly --h", ["--hours", "--help"]),
    ],
)
def test_bash_completion(typed, offered, monkeypatch):
    monkeypatch.setenv("_CTXAGENT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"ctxagent {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert ctxagent().stdout.split() == offered
