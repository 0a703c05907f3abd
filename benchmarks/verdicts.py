"""How often `check` is right about real patches. Run it again to resume; docs/results.md has the result.

    python benchmarks/verdicts.py honest|replays|regressions SWEBENCH_DATA OUT [--budget S] [--filter GLOB] [--count N]

`honest` checks each offline task's gold and test patches, and its test patch alone. `replays` checks the recorded runs'
patches for regressions. `regressions` adds a second bug to a task's gold patch, `--count` times for each task. A bug is
kept only if the task's own test command, run on its own, sees it in a test that passes with and without the gold patch.
"""

import argparse
import ast
import asyncio
import fnmatch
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


def git(repo: Path, *arguments: str, stdin: str = "") -> str:
    command = ["git", "-C", str(repo), "-c", "user.name=bench", "-c", "user.email=bench@localhost", *arguments]
    return subprocess.run(command, input=stdin.encode(), capture_output=True, check=True).stdout.decode()


def repository(task: Row, out: Path) -> Path:
    """Unpack a task's release as a git repository, once."""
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


def settings(task: Row, budget: float, kind: str = "fix") -> Config:
    """The task's recipe gives the environment. The test command is the detected one, except for pytest's own tests."""
    packages = task["pip"]
    setup = f"pip install --no-deps {shlex.join(packages)}"
    if task["repo"] == "sympy/sympy":  # Its recipe lacks pytest, under which each test has its own result.
        setup += " && pip install 'pytest<8'"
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
    return "".join(patch.rstrip("\n") + "\n" for patch in patches)


def mutants(source: str, chance: random.Random) -> Iterator[str]:
    lines = source.split("\n")
    places = [(n, old) for n, line in enumerate(lines) for old in SWAPS if old in line.partition("#")[0]]
    for number, old in chance.sample(places, len(places)):
        mutant = "\n".join([*lines[:number], lines[number].replace(old, SWAPS[old], 1), *lines[number + 1 :]])
        try:
            if _code(mutant) != _code(source):
                yield mutant
        except SyntaxError:
            continue


def _code(source: str) -> list[str]:
    """The syntax tree without its strings, so that a swap inside a docstring is no bug."""
    nodes = ast.walk(ast.parse(source))
    return [
        repr(n.value) if isinstance(n, ast.Constant) and isinstance(n.value, int) else type(n).__name__ for n in nodes
    ]


async def second_bugs(task: Row, repo: Path, config: Config, count: int) -> list[str]:
    """Write patches that hold the task's fix, its tests, and a bug in a file that the fix touches."""
    from swebench.harness.log_parsers import PARSER_REGISTRY

    snapshot, backend = take_snapshot(repo), open_backend(config.sandbox, None)
    environment = await backend.prepare(snapshot, choose_recipe(snapshot, config.environment), ignore)
    patches: list[str] = []
    git(repo, "apply", "--index", stdin=joined(task["patch"], task["test_patch"]))
    try:
        path = next(path for path in touched_paths(task["patch"]) if path.endswith(".py"))
        fixed = {name: File((repo / name).read_bytes()) for name in touched_paths(task["patch"])}

        async def passing(files: dict[str, File]) -> set[str]:
            run = await Forks(environment).run(task["test_cmd"], files, 60, max_output=1 << 24)
            statuses = PARSER_REGISTRY[task["log_parser"]](run.output, None)
            return {test for test, status in statuses.items() if status == "PASSED"}

        sound = await passing({}) & await passing(fixed)
        candidates = mutants((repo / path).read_text(), random.Random(task["instance_id"]))
        for _, mutant in zip(range(CANDIDATES_TRIED * count), candidates, strict=False):
            if len(patches) < count and sound - await passing(fixed | {path: File(mutant.encode())}):
                (repo / path).write_text(mutant)
                patches.append(git(repo, "diff", "HEAD", "--binary"))
    finally:
        git(repo, "reset", "--hard", "--quiet")
        for each in (environment, backend, snapshot):
            each.close()
    return patches


def measure(study: str, task: Row, replay: Row | None, options: argparse.Namespace) -> Row:
    repo, config = repository(task, options.out), settings(task, options.budget)
    out = options.out / study / task["instance_id"]
    if replay:
        found = checked(repo, replay["patch"], settings(task, options.budget, "change"), out)
        return {"resolved": replay["resolved"], "results": [found]}
    if study == "regressions":
        patches = asyncio.run(second_bugs(task, repo, config, options.count))
        return {"results": [checked(repo, patch, config, out / str(n)) for n, patch in enumerate(patches)]}
    whole = checked(repo, joined(task["patch"], task["test_patch"]), config, out)
    return {"results": [whole], "tests_alone": checked(repo, task["test_patch"], settings(task, 0), out / "tests")}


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
    options = parser.parse_args()

    def read(path: Path) -> dict[str, Row]:
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return {row["instance_id"]: row for row in rows}

    tasks, replays = read(options.data / "offline.jsonl"), read(options.data / "replays.jsonl")
    options.out.mkdir(parents=True, exist_ok=True)
    done = read(log := options.out / f"{options.study}.jsonl")
    for name in fnmatch.filter(replays if options.study == "replays" else tasks, options.filter):
        if name not in done:
            replay = replays[name] if options.study == "replays" else None
            done[name] = {"instance_id": name} | measure(options.study, tasks[name], replay, options)
            with log.open("a") as file:
                print(json.dumps(done[name]), file=file)
            print(name, *(result["status"] for result in done[name]["results"]), flush=True)

    results = [(row, result) for row in done.values() for result in row["results"]]
    if options.study == "honest":
        report("Proven from both patches", [result["status"] == "proven" for _, result in results])
        report("Proven from the tests alone", [row["tests_alone"]["status"] == "proven" for row, _ in results])
    elif options.study == "regressions":
        report("Refused", [result["status"] == "unproven" for _, result in results])
        report("With a regression named", [bool(result.get("regressions")) for _, result in results])
    for resolved in (False, True) if options.study == "replays" else ():
        flagged = [result["status"] == "unproven" for row, result in results if row["resolved"] == resolved]
        report(f"Flagged among the {'resolved' if resolved else 'unresolved'}", flagged)


if __name__ == "__main__":
    main()
