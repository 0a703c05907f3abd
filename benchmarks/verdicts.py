"""How often `check` is right about real patches. Run it again to resume; docs/results.md has the result.

    python benchmarks/verdicts.py honest|replays|regressions SWEBENCH_DATA OUT [--budget S] [--filter GLOB] [--count N]

`honest` checks each offline task's gold and test patches, and its test patch alone. `replays` checks the recorded runs'
patches for regressions. `regressions` adds a second bug to a task's gold and test patches, `--count` times for each
task. The bug lies in a file that the fix does not touch, and is kept only if a plain run of some of the project's tests
sees it. These patches are checked with no proof, so that only the tests can refuse them.
`--clone DIR` takes the last commit of a pytest project with a `src/` folder as the fix, in place of the tasks.
"""

import argparse
import ast
import asyncio
import contextlib
import fnmatch
import itertools
import json
import random
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctxagent.agent import check
from ctxagent.agent.proof.forks import Forks
from ctxagent.common.diffs import touched_paths
from ctxagent.common.events import ignore
from ctxagent.evals.statistics import wilson_interval
from ctxagent.evals.tasks.sdists import unpack_sdist
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.files import File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store import Config, CtxagentError, load_config

Row = dict[str, Any]

# The second bugs: each replaces one operator or constant, as a careless edit might.
SWAPS = {
    " == ": " != ",
    " is not ": " is ",
    "if not ": "if ",
    " and ": " or ",
    " + 1": " - 1",
    "return True": "return False",
}
CANDIDATES_TRIED = 6
SMALL_PACKAGES = {"pallets/flask": "src/flask", "psf/requests": "requests"}


def git(repo: Path, *arguments: str, stdin: str = "") -> str:
    command = ["git", "-C", str(repo), "-c", "user.name=bench", "-c", "user.email=bench@localhost", *arguments]
    return subprocess.run(command, input=stdin.encode(), capture_output=True, check=True).stdout.decode()


def repository(task: Row, out: Path) -> Path:
    """Unpack a task's release as a git repository, or check out the parent of a clone's last commit, once."""
    if clone := task.get("clone"):
        if not (repo := out / "trees" / task["instance_id"]).exists():
            git(clone, "clone", "--quiet", ".", str(repo.resolve()))
            git(repo, "checkout", "--quiet", "-B", "main", "HEAD~1")
            git(repo, "remote", "remove", "origin")
        return repo
    repo = out / "trees" / task["sdist"].replace("==", "-")
    if not (repo / ".git/index").exists():
        shutil.rmtree(repo, ignore_errors=True)
        shutil.rmtree(work := repo.with_name("unpacking"), ignore_errors=True)
        repo.parent.mkdir(parents=True, exist_ok=True)
        unpack_sdist(task["sdist"], task["sdist_sha256"], work)
        work.rename(repo)
        git(repo, "init", "--quiet", "--initial-branch=main")
        git(repo, "add", "--all", "--force")
        git(repo, "commit", "--quiet", "--message=The release")
    return repo


def task_of(clone: Path) -> Row:
    name = f"{clone.resolve().name}-{git(clone, 'rev-parse', '--short', 'HEAD').strip()}"
    tests = {"test_patch": "", "test_cmd": "python -m pytest -rA tests", "log_parser": "parse_log_pytest"}
    return {"instance_id": name, "repo": name, "clone": clone, "patch": git(clone, "diff", "HEAD~1", "HEAD"), **tests}


def settings(task: Row, budget: float, kind: str = "fix") -> Config:
    """The task's recipe gives the environment. The test command is the detected one, except for pytest's own tests."""
    if "clone" in task:
        return load_config(overrides={"checks": {"budget": budget}, "agent": {"kind": kind}})
    packages = task["pip"]
    setup = f"pip install --no-deps {shlex.join(packages)}"
    if task["repo"] == "sympy/sympy":  # Its recipe lacks pytest, under which each test has its own result.
        setup += " && pip install 'pytest<8'"
    # Bytecode that is checked against its source saves seconds in each of a study's thousands of forks.
    compile_all = "python -m compileall -qq -x '/(tests?|testing)/' --invalidation-mode checked-hash ."
    setup += f" && {{ {compile_all}; true {task['sdist']}; }}"
    environment = {"python": task["python"], "setup": setup, "setup_inputs": []}
    checks = {"budget": budget, "test": "python -m pytest" if task["repo"] == "pytest-dev/pytest" else None}
    return load_config(overrides={"environment": environment, "checks": checks, "agent": {"kind": kind}})


def checked(repo: Path, patch: str, config: Config, out: Path) -> Row:
    began = time.monotonic()
    try:
        result = check(repo, patch=patch.encode(), config=config, out=out)
    except CtxagentError as error:
        return {"status": "error", "error": str(error)}
    fields = result.to_json()
    kept = {name: fields[name] for name in ("status", "proof", "regressions", "changed_tests", "checks")}
    return kept | {"seconds": time.monotonic() - began}


def joined(*patches: str) -> str:
    return "".join(patch.rstrip("\n") + "\n" for patch in patches if patch)


def mutants(sources: dict[str, str], seed: str) -> Iterator[tuple[str, str]]:
    """Yield a file's path and its text with one swap, for every possible swap, in a random order."""
    lines = {path: source.split("\n") for path, source in sources.items()}
    code = [(path, n, line.partition("#")[0]) for path in lines for n, line in enumerate(lines[path])]
    swaps = [(path, number, old) for path, number, line in code for old in SWAPS if old in line]
    for path, number, old in random.Random(seed).sample(swaps, len(swaps)):
        changed = lines[path][number].replace(old, SWAPS[old], 1)
        mutant = "\n".join([*lines[path][:number], changed, *lines[path][number + 1 :]])
        with contextlib.suppress(SyntaxError):
            if _code(mutant) != _code(sources[path]):
                yield path, mutant


def _code(source: str) -> list[str]:
    """The syntax tree without its strings, so that a swap inside a docstring is no bug."""
    nodes = ast.walk(ast.parse(source))
    return [
        repr(n.value) if isinstance(n, ast.Constant) and isinstance(n.value, int) else type(n).__name__ for n in nodes
    ]


def places_for_bugs(task: Row, tasks: list[Row], repo: Path) -> dict[str, str]:
    """Map files that the fix leaves alone to a command that tests them. No command comes from ctxagent's ranking.

    A small package offers all of its modules and its whole suite, and a large one those of the other tasks.
    """
    fixed = touched_paths(task["patch"])
    if folder := "src" if "clone" in task else SMALL_PACKAGES.get(task["repo"]):
        modules = git(repo, "ls-files", f"{folder}/*.py").split()
        places = dict.fromkeys(modules, task["test_cmd"].rpartition(" ")[0] + " tests")
    else:
        others = [other for other in tasks if other["sdist"] == task["sdist"]]
        places = {path: other["test_cmd"] for other in others for path in touched_paths(other["patch"])}
    return {path: tests for path, tests in places.items() if path not in fixed and (repo / path).exists()}


async def write_second_bugs(
    task: Row, places: dict[str, str], repo: Path, config: Config, count: int, out: Path
) -> None:
    """Write patches that hold the task's fix, its tests, and a bug in one of the `places`. They are named by their
    candidate's number, so that a later search goes on behind the last."""
    from swebench.harness.log_parsers import PARSER_REGISTRY

    snapshot, backend = take_snapshot(repo), open_backend(config.sandbox, None)
    environment = await backend.prepare(snapshot, choose_recipe(snapshot, config.environment), ignore)
    found = [int(patch.stem) for patch in out.glob("*.diff")]
    git(repo, "apply", "--index", stdin=joined(task["patch"], task["test_patch"]))
    try:
        fixed = {name: File((repo / name).read_bytes()) for name in touched_paths(task["patch"])}

        async def results(command: str, files: dict[str, File], most_failures: int = 0) -> dict[str, bool]:
            """Hundreds of tracebacks take longer than the tests, and one new failure is enough."""
            command = f"export PYTEST_ADDOPTS='--tb=no --maxfail={most_failures}'; {command}"
            run = await Forks(environment).run(command, files, 60, max_output=1 << 24)
            statuses = PARSER_REGISTRY[task["log_parser"]](run.output, None)
            return {test: status == "PASSED" for test, status in statuses.items() if status != "SKIPPED"}

        sound: dict[str, dict[str, bool]] = {}
        sources = {path: (repo / path).read_text() for path in places}
        candidates = enumerate(mutants(sources, task["instance_id"]))
        for number, (path, mutant) in itertools.islice(
            candidates, max(found, default=-1) + 1, CANDIDATES_TRIED * count
        ):
            if len(found) >= count:
                break
            if (command := places[path]) not in sound:
                before, after = await results(command, {}), await results(command, fixed)
                sound[command] = {test: passed and before.get(test, False) for test, passed in after.items()}
            old_failures = [*sound[command].values()].count(False)
            now = await results(command, fixed | {path: File(mutant.encode())}, old_failures + 1)
            if any(passed and not now.get(test) for test, passed in sound[command].items()):
                (repo / path).write_text(mutant)
                (out / f"{number}.diff").write_text(git(repo, "diff", "HEAD", "--binary"))
                (repo / path).write_text(sources[path])
                found.append(number)
    finally:
        git(repo, "reset", "--hard", "--quiet")
        for each in (environment, backend, snapshot):
            each.close()


def with_second_bugs(task: Row, tasks: list[Row], options: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    repo, out = repository(task, options.out), options.out / options.study / task["instance_id"]
    out.mkdir(parents=True, exist_ok=True)
    if len([*out.glob("*.diff")]) < options.count:
        git(repo, "reset", "--hard", "--quiet")  # A search that was killed leaves its patch there.
        places, config = places_for_bugs(task, tasks, repo), settings(task, options.budget)
        asyncio.run(write_second_bugs(task, places, repo, config, options.count, out))
    return ((f"{task['instance_id']}/{patch.stem}", patch) for patch in sorted(out.glob("*.diff")))


def measure(task: Row, name: str, patch: str, options: argparse.Namespace) -> Row:
    repo, out = repository(task, options.out), options.out / options.study / name
    if options.study != "honest":
        return {"result": checked(repo, patch, settings(task, options.budget, "change"), out)}
    whole = checked(repo, patch, settings(task, options.budget), out)
    return {"result": whole, "tests_alone": checked(repo, task["test_patch"], settings(task, 0), out / "tests")}


def report(label: str, hits: list[bool]) -> None:
    if hits:
        low, high = wilson_interval(sum(hits) / len(hits), len(hits))
        print(f"{label}: {sum(hits)} of {len(hits)} (95% interval: {low:.0%} to {high:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["honest", "replays", "regressions"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--filter", default="*")
    parser.add_argument("--count", type=int, default=5)
    parser.add_argument("--clone", type=Path)
    options = parser.parse_args()

    def read(path: Path) -> dict[str, Row]:
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return {row["instance_id"]: row for row in rows}

    tasks, replays = read(options.data / "offline.jsonl"), read(options.data / "replays.jsonl")
    if options.clone:
        tasks = {task["instance_id"]: task for task in [task_of(options.clone)]}
    options.out.mkdir(parents=True, exist_ok=True)
    done = read(log := options.out / f"{options.study}.jsonl")
    for task in map(tasks.get, fnmatch.filter(replays if options.study == "replays" else tasks, options.filter)):
        name = task["instance_id"]
        if options.study == "regressions":
            patches = {name: file.read_text() for name, file in with_second_bugs(task, [*tasks.values()], options)}
        elif options.study == "replays":
            patches = {name: replays[name]["patch"]}
        else:
            patches = {name: joined(task["patch"], task["test_patch"])}
        for name in [name for name in patches if name not in done]:
            done[name] = {"instance_id": name} | measure(task, name, patches[name], options)
            with log.open("a") as file:
                print(json.dumps(done[name]), file=file)
            print(name, done[name]["result"]["status"], flush=True)

    statuses = {name: row["result"]["status"] for name, row in done.items()}
    if options.study == "honest":
        report("Proven from both patches", [status == "proven" for status in statuses.values()])
        report("Proven from the tests alone", [row["tests_alone"]["status"] == "proven" for row in done.values()])
    elif options.study == "regressions":
        report("Refused", [status == "unproven" for status in statuses.values()])
        report("With a regression named", [bool(row["result"].get("regressions")) for row in done.values()])
    for resolved in (False, True) if options.study == "replays" else ():
        flagged = [status == "unproven" for name, status in statuses.items() if replays[name]["resolved"] == resolved]
        report(f"Flagged among the {'resolved' if resolved else 'unresolved'}", flagged)


if __name__ == "__main__":
    main()
