"""The one progress display, on a terminal and in a log."""

import pytest

from ctxagent.agent import FromAttempt, Notice
from ctxagent.cli import progress
from ctxagent.cli.progress import ProgressDisplay

SECRET = "plain" + "word" + "7351x"


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def test_a_terminal_shows_the_count_and_the_status_on_one_line(terminal, capsys):
    with ProgressDisplay([SECRET]) as display:
        display.count("Scoring", 1, 4)
        display.advance()
        display(FromAttempt(2, Notice(f"[bold]{SECRET}\n\x1b]0;title\x07 {'long ' * 30}", transient=True)))
    out, err = capsys.readouterr()
    assert not out and "[2/4] #2 [bold][redacted]" in err and "━" in err and "…" in err
    assert SECRET not in err and "\x1b]" not in err


def test_a_log_gets_every_notice_but_a_status_only_after_a_silence(capsys, monkeypatch):
    with ProgressDisplay() as display:
        display(Notice("Started."))
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOGGED_STATUSES", float("inf"))
        display.count("Scoring", 1, 2000)
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOGGED_STATUSES", -1)
        display.count("Scoring", 1200, 2000)
    assert capsys.readouterr().err == "Started.\n[1,200/2,000] Scoring\n"


def test_nothing_is_animated_while_the_user_types(terminal, capsys):
    with ProgressDisplay(status="Waiting", interactive=True):
        pass
    assert capsys.readouterr().err == ""
