"""Practice tasks: a bug in one of a repository's modules, a user's report of it, and visible and hidden tests."""

import random
from itertools import islice, zip_longest
from pathlib import Path

from ctxagent.common.diffs import read_patch
from ctxagent.common.digests import digest
from ctxagent.common.files import write_atomically
from ctxagent.sandbox.files import ROOT, Change, File
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.pair import Split
from ctxagent.store.task import JUNIT, JUNIT_REPORT, PYTEST, Origin, Task
from ctxagent.training.practice import wordings
from ctxagent.training.practice.bugs import Bug, bugs_of
from ctxagent.training.practice.corpus import PracticeModule, repositories

BUGS_IN_TRAINING = 2
# Pinned, so that every machine's policy reads the same output.
_PACKAGES = ["iniconfig==2.3.1", "packaging==26.4", "pluggy==1.7.0", "pygments==2.21.1", "pytest==9.2.0"]


def practice_tasks(split: Split, functions: int, folder: Path) -> list[Task]:
    """Write a split's repositories into `folder`, and make its tasks. A held-out function gets one bug."""
    each = BUGS_IN_TRAINING if split == "train" else 1
    by_function: list[list[Bug]] = []
    homes: dict[str, list[PracticeModule]] = {}
    for modules in repositories(split, functions):
        write_modules(modules, folder / modules[0].name)
        homes |= {module.name: modules for module in modules}
        by_function += [list(islice(bugs, each)) for module in modules for bugs in bugs_of(module)]
    by_function = by_function[:functions]
    random.Random(split).shuffle(by_function)
    bugs = [bug for bugs in zip_longest(*by_function) for bug in bugs if bug]
    patches = zip(bugs, patches_of(bugs), patches_of(bugs, planting=True), strict=True)
    return [_task(bug, fix, planting, folder, homes[bug.module.name]) for bug, fix, planting in patches]


def write_modules(modules: list[PracticeModule], repository: Path) -> None:
    repository.mkdir(parents=True, exist_ok=True)
    for name, text in (file for module in modules for file in module.files().items()):
        write_atomically(repository / name, text.encode(), mode=0o666)


def _task(bug: Bug, fix: str, planting: str, folder: Path, modules: list[PracticeModule]) -> Task:
    module, identity = bug.module, name_of(bug)

    def test_name(function: str, visible: bool) -> str:
        return f"{module.test_module(visible=visible)}::test_{function}"

    tests = [test_name(function, visible) for visible in (True, False) for function in module.functions]
    failing = {test_name(each.example.function, each.example.is_visible) for each in bug.failures}
    files = " ".join(f"{module.test_module(visible=visible)}.py" for visible in (True, False))
    return Task(
        instance_id=identity,
        problem_statement=_issue(bug, random.Random(identity)),
        patch=fix,
        bug_patch=planting,
        FAIL_TO_PASS=[test for test in tests if test in failing],
        PASS_TO_PASS=[test for test in tests if test not in failing],
        log_parser=JUNIT,
        repo="practice",
        difficulty=bug.kind,
        path=str(folder / modules[0].name),
        pip=_PACKAGES,
        test_cmd=f"{PYTEST}-q --tb=native --rootdir={ROOT} --junitxml={JUNIT_REPORT} {files}",
        hidden_files=[f"{each.test_module(visible=False)}.py" for each in modules],
        origin=Origin(
            kind="procedural", function=bug.function.address, change=bug.kind, split=module.split, weak=False
        ),
    )


def name_of(bug: Bug) -> str:
    return f"practice.{bug.module.name}-{digest(bug.source.encode(), 10)}"


def patches_of(bugs: list[Bug], *, planting: bool = False) -> list[str]:
    """Write the patch that fixes each bug, or that plants it. Each is in a folder of its own, so that git runs once."""
    changes = []
    for number, bug in enumerate(bugs):
        broken, sound = File(bug.source.encode()), File(bug.module.source.encode())
        changes.append(Change(f"{number:07}/{bug.module.path}", *((sound, broken) if planting else (broken, sound))))
    return [file.text.replace(file.path, file.path.partition("/")[2]) for file in read_patch(make_patch(changes))]


def changed_line(task: Task) -> tuple[str, str]:
    """Return the broken line and the sound one."""
    lines = task.patch.split("\n")[4:]
    (broken,), (sound,) = ([line[1:] for line in lines if line.startswith(sign)] for sign in "-+")
    return broken, sound


def _issue(bug: Bug, chance: random.Random) -> str:
    """Report one visible failure. It may be that of a function which only calls the broken one."""
    example, got, raises = chance.choice([failure for failure in bug.failures if failure.example.is_visible])
    wording = chance.choice(wordings.HELD_OUT if bug.module.split == "test" else wordings.TRAINING)
    result = f"the error {got}" if raises else got
    return wording.format(what=example.what, call=example.call, want=repr(example.expected), got=result)
