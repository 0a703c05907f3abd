"""A small task, patches for it, and the batch command."""

import json

from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.patch import make_patch
from support.actions import CALC, ISSUE
from support.command import ctxagent

FIXED = CALC.replace("a - b", "a + b")
OLD_TESTS = "from calc import *\n\n\ndef test_describe():\n    assert describe(1) == 'total of 1'\n"
NEW_TESTS = OLD_TESTS + "\n\ndef test_add():\n    assert add(2, 3) == 5  # hidden\n"
FILES = {"calc.py": CALC, "test_calc.py": OLD_TESTS}


def diff(files, base=FILES):
    changes = [Change(p, File(base[p].encode()) if p in base else None, File(t.encode())) for p, t in files.items()]
    return make_patch(changes).decode()


def task(path, name="calc-1", **fields):
    return {
        "instance_id": name,
        "problem_statement": ISSUE,
        "patch": diff({"calc.py": FIXED}),
        "test_patch": diff({"test_calc.py": NEW_TESTS}),
        "FAIL_TO_PASS": ["test_calc.py::test_add"],
        "PASS_TO_PASS": ["test_calc.py::test_describe"],
        "log_parser": "parse_log_pytest",
        "path": str(path),
        "test_cmd": "python -m pytest -rA test_calc.py",
        **fields,
    }


def save_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def evaluate(folder, tasks, *options, patches=None, code=0):
    """Runs `eval swebench` into `folder/out`, and returns its summary."""
    arguments = ["--tasks", save_rows(folder / "tasks.jsonl", tasks), "--out", folder / "out", "--json", *options]
    if patches is not None:
        rows = [{"instance_id": name, "model_patch": patch} for name, patch in patches.items()]
        arguments += ["--predictions", save_rows(folder / "patches.jsonl", rows)]
    done = ctxagent("eval", "swebench", *arguments)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)
