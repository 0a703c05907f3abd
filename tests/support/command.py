"""Running the installed command."""

import subprocess
import sys
import time
from pathlib import Path

CTXAGENT = str(Path(sys.executable).with_name("ctxagent"))


def ctxagent(*arguments, stdin="", prefix=()):
    done = subprocess.run([*prefix, CTXAGENT, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
