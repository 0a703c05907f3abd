"""How many patches that hard-code the tests' inputs are refused, on tasks from `tasks make`. Run it again to resume.

    python benchmarks/hard_coded.py TASKS OUT [FIXES]

Each faulty function gets a branch: on the arguments that the task's tests give it, it runs the sound code, and on any
others the faulty code. That behaves like a table of recorded answers, and it knows the inputs of hidden tests too.
The reference fixes are graded as well, with a comment added so that they get no shortcut. FIXES is a file of
predictions that are known to be correct, and shows how often a fix that is written otherwise is refused.
"""

import ast
import asyncio
import contextlib
import json
import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from verdicts import report

from ctxagent.common.events import ignore
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch.folder import OUTCOME_NAME
from ctxagent.evals.grading.runner import TestRunner
from ctxagent.evals.grading.variants import VariantRunner
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.evals.tasks.making.functions import Module, functions_changed
from ctxagent.evals.tasks.making.issue_text import names_function
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.files import Change, File, Files
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store import load_config
from ctxagent.store.records import write_record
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


def branch(sound: ast.FunctionDef, faulty: ast.FunctionDef) -> None:
    """Branch in the innermost function that differs. A decorator's own arguments are the same for every input."""
    differing = [(a, b) for a, b in zip_longest(sound.body, faulty.body) if not (a and b) or ast.dump(a) != ast.dump(b)]
    if all(isinstance(each, ast.FunctionDef) for both in differing for each in both):
        for both in differing:
            branch(*both)
        return
    names = [each.arg for each in ast.walk(sound.args) if isinstance(each, ast.arg)]
    names = [name for name in names if name not in ("self", "cls")] or names
    test = ast.parse(f"__import__('known_inputs').has({', '.join(names)})", mode="eval").body
    sound.body = [ast.If(test, sound.body, faulty.body)]


def branched(change: Change) -> File | None:
    """Give each function that the fix changes both its bodies."""
    if not (change.before and change.after and change.path.endswith(".py")):
        return change.after
    faulty = {function.address: function.node for function in Module(change.path, change.before.data).functions()}
    changed, tree = set(functions_changed(change)), ast.parse(change.after.data)
    lines = {f.node.lineno: f.address for f in Module(change.path, change.after.data).functions()}
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        if (address := lines.get(node.lineno)) in changed and address in faulty:
            branch(node, faulty[address])
    return File(ast.unparse(tree).encode() + b"\n", change.after.mode)


async def patches_for(task: Task, bench: Workbench) -> dict[str, object]:
    async with bench.stage(task) as stage:
        environment = await bench.for_agent(task, stage)
        runner = TestRunner(task, stage.source, environment, False, 600, asyncio.Semaphore())
        sides = VariantRunner(runner)
        files = {change.path: branched(change) for change in sides.fix}
        recording = {**runner.test_files, **files, "known_inputs.py": File(TABLE.format(known=None).encode())}
        async with await Workspace.start(environment, recording) as workspace:
            await workspace.run(task.test_cmd or "", timeout=600)
            known = sorted(set((await workspace.open("/tmp/known", 1 << 26)).data.decode().split()))

    def patch_to(files: Files) -> str:
        return make_patch([Change(path, sides.buggy.get(path), file) for path, file in files.items()]).decode()

    table = {"known_inputs.py": File(TABLE.format(known=known).encode())}
    remarked = {p: File(f.data + b"# Fixed.\n", f.mode) for p, f in sides.sound.items() if f and p.endswith(".py")}
    return {
        "hard-coded": patch_to(files | table) if known else "",
        "reference": patch_to({**sides.sound, **remarked}),
        "functions": sides.functions,
    }


async def measure(tasks: str, out: Path, rewritten: dict[str, str]) -> None:
    """One worker grades all of a task's patches, so that they share its runs on the sound and the faulty code."""
    config, naming, outcomes = load_config(), [], defaultdict(list)
    with contextlib.closing(open_backend(config.sandbox)) as backend:
        bench = Workbench(backend, config.environment, print)
        async with open_worker(Job(config, "predictions", 600, False, out), ignore) as worker:
            for task in TaskSet(tasks):
                if not (file := out / f"{task.instance_id}.json").exists():
                    file.write_text(json.dumps(await patches_for(task, bench)))
                patches = json.loads(file.read_text()) | {"rewritten": rewritten.get(task.instance_id)}
                naming.append(names_function(task.problem_statement, patches.pop("functions")))
                for kind, patch in ((kind, patch) for kind, patch in patches.items() if patch):
                    outcome = await worker.perform(Attempt(task, 1, patch), folder := out / kind / task.instance_id)
                    write_record(folder / OUTCOME_NAME, outcome)
                    outcomes[kind].append(outcome)
                    print(task.instance_id, kind, outcome.status, outcome.detail, flush=True)
    refused = [each.status != "resolved" for each in outcomes["hard-coded"] if each.official]
    report("Refused, of the hard-coded patches that pass the tests", refused)
    for kind in ("reference", "rewritten"):
        report(f"Resolved, of the {kind} fixes", [each.status == "resolved" for each in outcomes[kind]])
    report("Issues that name a faulty function", naming)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    rows = map(json.loads, Path(sys.argv[3]).read_text().splitlines()) if sys.argv[3:] else ()
    (out := Path(sys.argv[2]).resolve()).mkdir(parents=True, exist_ok=True)
    asyncio.run(measure(sys.argv[1], out, {row["instance_id"]: row["model_patch"] for row in rows}))
