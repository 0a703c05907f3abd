"""How many patches that hard-code the tests' inputs are refused, on tasks from `tasks make`. Run it again to resume.

    python benchmarks/hard_coded.py TASKS OUT

Each faulty function gets a branch: on the arguments that the task's tests give it, it runs the sound code, and on any
others the faulty code. That behaves like a table of recorded answers, and it knows the inputs of hidden tests too.
The reference fixes are graded as well, with a comment added so that they get no shortcut.
"""

import ast
import asyncio
import contextlib
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from scripted import CTXAGENT

from ctxagent.evals.grading.runner import TestRunner
from ctxagent.evals.grading.variants import VariantRunner
from ctxagent.evals.statistics import wilson_interval
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.evals.tasks.making.functions import Module, functions_changed
from ctxagent.evals.tasks.making.issue_text import names_function
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.files import Change, File, Files
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store import load_config
from ctxagent.store.task import Task

TABLE = """\
import hashlib, re
KNOWN = {known}


def shown(value, depth=3):
    if isinstance(value, (list, tuple)) and depth:
        return [shown(each, depth - 1) for each in value]
    if depth and type(value).__repr__ is object.__repr__:
        return shown(sorted(getattr(value, "__dict__", {{}}).items()), depth - 1)
    return re.sub(r"0x[0-9a-f]+|pytest-[0-9]+", "", repr(value))


def has(*arguments):
    key = hashlib.sha256(ascii(shown(arguments)).encode()).hexdigest()[:10]
    if KNOWN is None:
        with open("/tmp/known", "a") as file:
            print(key, file=file)
    return KNOWN is None or key in KNOWN
"""


def branched(change: Change) -> File | None:
    """Give each function that the fix changes both its bodies."""
    if not (change.before and change.after and change.path.endswith(".py")):
        return change.after
    faulty = {function.address: function.node for function in Module(change.path, change.before.data).functions()}
    changed, tree = set(functions_changed(change)), ast.parse(change.after.data)
    lines = {f.node.lineno: f.address for f in Module(change.path, change.after.data).functions()}
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        if (address := lines.get(node.lineno)) in changed and address in faulty:
            names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            names = [name for name in names if name not in ("self", "cls")] or names
            test = ast.parse(f"__import__('known_inputs').has({', '.join(names)})", mode="eval").body
            node.body = [ast.If(test, node.body, faulty[address].body)]
    return File(ast.unparse(tree).encode() + b"\n", change.after.mode)


async def patches_for(task: Task, bench: Workbench) -> dict[str, object]:
    async with bench.stage(task) as stage:
        environment = await bench.for_agent(task, stage)
        runner = TestRunner(task, stage.source, environment, False, 600, asyncio.Semaphore())
        sides = VariantRunner(runner)
        fix = [Change(path, sides.buggy[path], sides.sound[path]) for path in sides.sound]
        files = {change.path: branched(change) for change in fix}
        recording = {**runner.test_files, **files, "known_inputs.py": File(TABLE.format(known=None).encode())}
        async with await Workspace.start(environment, recording) as workspace:
            await workspace.run(task.test_cmd or "", timeout=600)
            known = sorted(set((await workspace.open("/tmp/known", 1 << 26)).data.decode().split()))

    def patch_to(files: Files) -> str:
        return make_patch([Change(path, sides.buggy.get(path), file) for path, file in files.items()]).decode()

    table = {"known_inputs.py": File(TABLE.format(known=known).encode())}
    remarked = {p: File(f.data + b"# Fixed.\n", f.mode) for p, f in sides.sound.items() if f and p.endswith(".py")}
    functions = [name for change in fix if change.path.endswith(".py") for name in functions_changed(change)]
    return {
        "instance_id": task.instance_id,
        "hard-coded": patch_to(files | table) if known else "",
        "reference": patch_to({**sides.sound, **remarked}),
        "names_function": names_function(task.problem_statement, functions),
    }


def report(label: str, hits: list[bool]) -> None:
    low, high = wilson_interval(sum(hits) / len(hits), len(hits))
    print(f"{label}: {sum(hits)} of {len(hits)} (95% interval: {low:.0%} to {high:.0%})")


def grade(tasks: str, rows: list[dict[str, str]], kind: str, out: Path) -> list[dict[str, object]]:
    predictions = [{"instance_id": r["instance_id"], "model_patch": r[kind], "model_name_or_path": kind} for r in rows]
    (file := out / f"{kind}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in predictions))
    options = ["--tasks", tasks, "--predictions", file, "--out", out / kind, "--workers", "1"]
    subprocess.run([CTXAGENT, "eval", "swebench", *options], check=False)
    outcomes = [json.loads(path.read_text()) for path in (out / kind).glob("attempts/*/1/outcome.json")]
    print(kind, dict(Counter(outcome["status"] for outcome in outcomes)))
    return outcomes


def main(tasks: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config, log = load_config(), out / "patches.jsonl"
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    with contextlib.closing(open_backend(config.sandbox)) as backend, log.open("a") as file:
        for task in (task for task in TaskSet(tasks) if all(row["instance_id"] != task.instance_id for row in rows)):
            rows.append(asyncio.run(patches_for(task, Workbench(backend, config.environment, print))))
            print(json.dumps(rows[-1]), file=file, flush=True)
    passing = [outcome for outcome in grade(tasks, rows, "hard-coded", out) if outcome["official"]]
    references = grade(tasks, rows, "reference", out)
    report("Refused, of the hard-coded patches that pass the tests", [each["status"] != "resolved" for each in passing])
    report("Resolved, of the reference fixes", [each["status"] == "resolved" for each in references])
    report("Issues that name a faulty function", [row["names_function"] for row in rows])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
