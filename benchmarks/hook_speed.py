"""What the hook adds to a turn that changes nothing, beside a Python hook that only runs `git status`.

    python benchmarks/hook_speed.py [ROUNDS] [FILES ...]

A turn is two calls, at the prompt and at the stop. Each turn is a new session's first, which is the slowest: the
uncommitted files have to be copied. Times are CPU seconds of whole processes, git's included, so that other work on
the machine disturbs them less.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from scripted import CTXAGENT, report

OURS = [str(CTXAGENT), "hook", "run", "claude", "--kind=change", "--rounds=3", "--timeout=900"]
PEER_CODE = """
import json, subprocess, sys
status = ["git", "--no-optional-locks", "status", "--porcelain", "--untracked-files=all"]
subprocess.run(status, cwd=json.load(sys.stdin)["cwd"], capture_output=True, check=True)
print("{}")
"""
EDITED, UNTRACKED, FILES_A_FOLDER = 200, 1000, 20


def write(repo: Path, prefix: str, count: int, line: str) -> None:
    for number in range(count):
        folder = number // FILES_A_FOLDER
        file = repo / f"{prefix}{folder // FILES_A_FOLDER}/{folder}/{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{line} {number}\n" * 150)


def turn_seconds(command: list[str], repo: Path) -> float:
    before, session = resource.getrusage(resource.RUSAGE_CHILDREN), uuid.uuid4().hex
    for name in ("UserPromptSubmit", "Stop"):
        event = json.dumps({"hook_event_name": name, "session_id": session, "cwd": str(repo)})
        answer = subprocess.check_output(command, input=event, text=True)
        assert answer == "{}\n", answer
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(name: str, repo: Path, rounds: int) -> None:
    peer = [sys.executable, "-c", PEER_CODE]
    _, *timed = ((turn_seconds(OURS, repo), turn_seconds(peer, repo)) for _ in range(rounds + 1))  # The first warms up.
    report(name, "s", timed)


def measure(rounds: int, files: int, folder: Path) -> None:
    write(repo := folder / "repo", "package", files, "committed = ")
    time.sleep(1)  # Git reads a file again at each look if it is as new as the index.
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost", "-c", "gc.auto=0"]
    for arguments in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message=First"]):
        subprocess.run(["git", *identity, *arguments], cwd=repo, check=True)
    compare(f"{files:,} files, clean", repo, rounds)
    write(repo, "package", min(EDITED, files), "edited = ")
    write(repo, "new", UNTRACKED, "untracked = ")
    compare(f"{files:,} files, {EDITED} edited, {UNTRACKED:,} new", repo, rounds)


if __name__ == "__main__":
    rounds, *sizes = map(int, sys.argv[1:] or ["20"])
    for size in sizes or [200, 7000, 50_000]:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CTXAGENT_HOME"] = f"{scratch}/state"
            # An installed package is compiled already, and a checkout may not be.
            os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch}/compiled"
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            measure(rounds, size, Path(scratch))
