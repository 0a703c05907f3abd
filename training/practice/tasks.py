"""One-line bugs from `tasks make`, each narrowed to a repository of two files and reported in a user's words."""

import ast
import contextlib
import random
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.diffs import touched_paths
from ctxagent.common.records import updated
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.evals.tasks.making.make import make_tasks
from ctxagent.evals.tasks.making.search import MakeOptions
from ctxagent.evals.tasks.trees import patched_files, source_snapshot
from ctxagent.store import Config
from ctxagent.store.pair import Split
from ctxagent.store.task import Task
from ctxagent.training.practice import wordings
from ctxagent.training.practice.corpus import PracticeFunction, read_functions, write_repositories

HELD_OUT_TASKS = 100
SHARE_IN_ORIGINAL_WORDS = 0.06


async def practice_tasks(split: Split, functions: int, work: Path, config: Config, listener: Listener) -> list[Task]:
    """Make a split's tasks, resuming in `work`. The test split has few functions, so each gets two bugs."""
    made = work / f"made-{split}.jsonl"
    each = 2 if split == "test" else 1
    for repository, size in write_repositories(split, work / "repositories", functions).items():
        options = MakeOptions(size * each, "procedural", per_function=each, inspects=False)
        await make_tasks(repository, made, options, config, listener)
    known = read_functions()
    tasks = [_narrowed(task, known) for task in TaskSet(str(made)) if changed_line(task)]
    random.Random(split).shuffle(tasks)
    return tasks[:HELD_OUT_TASKS] if split == "test" else tasks


def changed_line(task: Task) -> tuple[str, str] | None:
    """The broken line and the sound one. None if the fix is anything but one line for another."""
    lines = task.patch.split("\n")[4:]
    removed, added = ([line[1:] for line in lines if line.startswith(sign)] for sign in "-+")
    return (removed[0], added[0]) if len(removed) == len(added) == 1 else None


def function_name(task: Task) -> str:
    assert task.origin
    return task.origin.function.rpartition("::")[2]


def broken_function(task: Task) -> str:
    with contextlib.closing(source_snapshot(task)) as source:
        (file,) = patched_files(source, task.bug_patch, "bug_patch").values()
    assert file
    return next(part for part in file.data.decode().split("\n\n\n") if f"def {function_name(task)}(" in part).strip()


def _narrowed(task: Task, functions: dict[str, PracticeFunction]) -> Task:
    assert task.origin and task.path
    (file,) = touched_paths(task.patch)
    function = functions[function_name(task)]
    others = sorted({path.name for path in Path(task.path).glob("*.py")} - {file, f"test_{file}"})
    chance = random.Random(task.instance_id)
    issue = task.problem_statement
    if task.origin.split != "train" or chance.random() > SHARE_IN_ORIGINAL_WORDS:
        wording = chance.choice(wordings.HELD_OUT if task.origin.split == "test" else wordings.TRAINING)
        issue = wording.format(name=function.name, file=file, **_symptom(task, function))
    return updated(task, problem_statement=issue, hidden_files=others)


def _symptom(task: Task, function: PracticeFunction) -> dict[str, str]:
    """The first example that the bug breaks. The code is this package's own, and `tasks make` has seen it end."""
    names: dict[str, object] = {}
    exec(broken_function(task), names)
    for example in function.examples:
        check = ast.parse(example).body[0]
        assert isinstance(check, ast.Assert) and isinstance(check.test, ast.Compare)
        call, want = ast.unparse(check.test.left), ast.unparse(check.test.comparators[0])
        try:
            if eval(ast.unparse(check.test), names):
                continue
            does = f"returns {eval(call, names)!r}"
        except Exception as error:
            does = f"raises {type(error).__name__}"
        return {"call": call, "want": want, "does": does}
    raise AssertionError(f"No example of {function.name} fails.")
