"""ctxagent beside mini-swe-agent, each installed by pip and run as a command, against one server that answers at once.

    python benchmarks/peer_speed.py LARGE_REPO WORK [PART...]

The parts are `solve`, `large`, `larger`, `batch` and `tenfold`. WORK keeps the installations, and the repositories
that are made of LARGE_REPO's files: one with a generated history of 30,000 commits, and one ten times its size.
Both agents run in bubblewrap, take turns, and make the same fix in the same number of steps. ctxagent alone also checks
evidence, proves the fix and, in a batch, grades it. Neither installs the repository's dependencies.
"""

import asyncio
import json
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from scripted import CHECK, FILES, ISSUE, USUAL_STEPS, Script, Server, measured, report, script, write_repo, write_tasks

PEER = "mini-swe-agent==2.4.6"
PROJECT = Path(__file__).resolve().parents[1]
ROUNDS, LONG_ROUNDS = 9, 3
COMMITS, FILES_PER_COMMIT, COMMITS_PER_TAG = 30_000, 2, 100
FIRST_DAY = 1_400_000_000
IN_SANDBOX = "cat calc.py"
IN_HISTORY = "git log -1 HEAD~20000"
TASKS, WORKERS = 32, 16
SHORT = 4
# The peer would fetch a price list, and ask for a model on its first start.
PEER_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
}

Figures = dict[str, float]


@dataclass
class Ours:
    programs: Path
    script = staticmethod(script)

    def solve(self, repo: Path, url: str, out: Path, steps: int) -> list[object]:
        return [self.programs / "ctxagent", "solve", repo, ISSUE, "--setup", "true", *self._options(url, out, steps)]

    def batch(self, tasks: Path, url: str, out: Path, steps: int) -> list[object]:
        options = ["--tasks", tasks, "--workers", WORKERS, *self._options(url, out, steps)]
        return [self.programs / "ctxagent", "eval", "swebench", *options]

    def fixed(self, out: Path) -> int:
        return len(json.loads((out / "summary.json").read_text())["resolved_ids"])

    def _options(self, url: str, out: Path, steps: int) -> list[object]:
        return ["--base-url", url, "--sandbox", "bubblewrap", "--max-steps", steps, "--out", out]


@dataclass
class Peer:
    programs: Path

    @staticmethod
    def script(steps: int) -> Script:
        searches = [arguments["command"] for _, arguments in script(steps)[1:-3]]
        submit = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat calc.py"
        commands = ["cat calc.py", *searches, "sed -i 's/a - b/a + b/' calc.py", CHECK, submit]
        return [("bash", {"command": command}) for command in commands]

    def solve(self, repo: Path, url: str, out: Path, steps: int) -> list[object]:
        options = ["-c", "mini.yaml", "-c", f"environment.cwd={repo}", *self._options(url, steps)]
        return [self.programs / "mini", "-t", ISSUE, "-y", "--exit-immediately", "-o", out / "run.json", *options]

    def batch(self, tasks: Path, url: str, out: Path, steps: int) -> list[object]:
        # Its bubblewrap environment starts empty.
        start = f"run.env_startup_command=printf %s {shlex.quote(FILES['calc.py'])} >calc.py"
        options = ["-c", "swebench.yaml", "-c", 'environment.cwd=""', "-c", start, *self._options(url, steps)]
        (data := tasks.parent / "data").mkdir(exist_ok=True)
        shutil.copy(tasks, data / "test.jsonl")
        chosen = ["--subset", data, "--split", "test", "-w", WORKERS, "-o", out]
        return [self.programs / "mini-extra", "swebench", *chosen, *options]

    def fixed(self, out: Path) -> int:
        return sum("a + b" in row["model_patch"] for row in json.loads((out / "preds.json").read_text()).values())

    def _options(self, url: str, steps: int) -> list[object]:
        settings = ["-c", f"model.model_kwargs.api_base={url}", "-c", f"agent.step_limit={steps}"]
        return ["-m", "openai/scripted", "--environment-class", "bubblewrap", *settings]


Agent = Ours | Peer


def install(folder: Path, requirement: object) -> Path:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-qq", str(requirement)], check=True)
    return folder / "bin"


def size_mb(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


async def solve(agent: Agent, repo: Path, steps: int, *, first: str | None = None, **options: Any) -> Figures:
    """The run's `first` command may be given. The peer edits in place, so it has a repository of its own."""
    actions = agent.script(steps)
    if first:
        actions[0] = "bash", {"command": f"{first} && {IN_SANDBOX}"}
    with tempfile.TemporaryDirectory() as out:
        async with Server(lambda _: actions).running() as server:
            own = repo if isinstance(agent, Ours) else write_repo(repo.with_name(f"{repo.name}-peer"))
            run = await measured(agent.solve(own, server.url, Path(out), steps), **options)
    assert len(server.times) == steps
    gaps = [later - earlier for earlier, later in pairwise(server.times)]
    return {
        "start-up, s": server.times[0] - run.began,
        "first step, s": server.times[1] - run.began,
        "step, ms": 1000 * statistics.median(gaps),
        "whole run, s": run.seconds,
        "memory, MB": run.peak_mb,
    }


async def batch(agent: Agent, count: int, steps: int) -> Figures:
    actions = agent.script(steps)
    with tempfile.TemporaryDirectory() as name:
        tasks, out = write_tasks(Path(name), count), Path(name, "out")
        async with Server(lambda _: actions).running() as server:
            run = await measured(agent.batch(tasks, server.url, out, steps), sample_every=2)
        assert (agent.fixed(out), len(server.times)) == (count, count * steps)
    return {"whole run, s": run.seconds, "memory, MB": run.peak_mb}


async def compare(
    title: str, agents: list[Agent], rounds: int, run: Callable[[Agent], Awaitable[Figures]], *shown: str
) -> None:
    results = [[await run(agent) for agent in agents] for _ in range(rounds)]
    for key in shown:
        name, unit = key.split(", ")
        report(f"{title}: {name}", unit, [(ours[key], theirs[key]) for ours, theirs in results])


def git(folder: Path, *arguments: str, time: int = FIRST_DAY) -> None:
    author = ["-c", "user.name=a", "-c", "user.email=a@localhost", "-c", "gc.auto=0"]
    env = os.environ | dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{time} +0000")
    subprocess.run(["git", *author, *arguments], cwd=folder, env=env, check=True, capture_output=True)


def generated_commits(folder: Path) -> Iterator[bytes]:
    """A stream for `git fast-import`, in which each commit after the first adds a line to a few Python files."""
    sources = sorted(path for path in folder.rglob("*.py") if 1000 < path.stat().st_size < 20_000)
    draws = random.Random(0)
    for number in range(COMMITS - 2):
        message = f"Change {number}"
        yield f"commit refs/heads/main\ncommitter a <a@localhost> {FIRST_DAY + 60 * number} +0000\n".encode()
        yield (
            f"data {len(message)}\n{message}\n{'' if number else 'from refs/heads/main^0'}\n".rstrip().encode() + b"\n"
        )
        for path in draws.sample(sources, FILES_PER_COMMIT):
            data = path.read_bytes() + f"# {message}\n".encode()
            yield f"M 100644 inline {path.relative_to(folder)}\ndata {len(data)}\n".encode() + data + b"\n"
        if number % COMMITS_PER_TAG == 0:
            yield f"reset refs/tags/v{number}\nfrom refs/heads/main\n\n".encode()


def large_repository(source: Path, work: Path, copies: int) -> Path:
    """Make a repository of `copies` of the files, and the same files for the peer, unless `work` has them."""
    folder, history = work / f"copies-{copies}", work / "copies-1/.git"
    if folder.with_suffix(".done").exists():
        return folder
    for target in (folder, folder.with_name(f"{folder.name}-peer")):
        shutil.rmtree(target, ignore_errors=True)
        for number in range(copies):
            place = target / (f"copy{number}" if number else "")
            shutil.copytree(source, place, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        write_repo(target)
    if copies == 1:
        for command in (["init", "--initial-branch=main"], ["add", "--all"], ["commit", "--message=First"]):
            git(folder, *command)
        with subprocess.Popen(["git", "fast-import", "--quiet"], cwd=folder, stdin=subprocess.PIPE) as importing:
            assert importing.stdin
            importing.stdin.writelines(generated_commits(folder))
        assert importing.returncode == 0
    else:
        large_repository(source, work, 1)
        shutil.copytree(history, folder / ".git")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=Last", time=FIRST_DAY + 60 * COMMITS)
    folder.with_suffix(".done").touch()
    return folder


async def compare_first_steps(agents: list[Agent], folder: Path, rounds: int) -> None:
    """The first step is a command in the sandbox. The last row waits for the history, which the peer has in place."""
    title = f"{subprocess.check_output(['git', 'ls-files'], cwd=folder).count(10):,} files"
    caches = Path(os.environ["CTXAGENT_HOME"], "cache")

    async def unseen(agent: Agent, first: str = "true") -> Figures:
        for cache in ("snapshots", "history", "tags", "collections") if isinstance(agent, Ours) else ():
            if (caches / cache).exists():  # Moved and not removed, as the disk would still be busy with that.
                (caches / cache).rename(caches.with_name(f"{cache}-{time.time_ns()}"))
        return await seen(agent, first)

    async def seen(agent: Agent, first: str = "true") -> Figures:
        os.sync()
        return await solve(agent, folder, SHORT, first=first if isinstance(agent, Ours) else "true")

    async def edited(agent: Agent, first: str = "true") -> Figures:
        (folder / "changed.txt").write_text(str(time.time_ns()))
        return await seen(agent, first)

    (folder / "changed.txt").unlink(missing_ok=True)
    for name, run in (("never seen", unseen), ("seen", seen), ("edited", edited)):
        await compare(f"{title}, {name}", agents, rounds, run, "first step, s")
    await compare(f"{title}, edited, `git log`", agents, 1, lambda agent: edited(agent, IN_HISTORY), "first step, s")
    await compare(
        f"{title}, never seen, `git log`", agents, 1, lambda agent: unseen(agent, IN_HISTORY), "first step, s"
    )


async def measure(large: Path, work: Path, folder: Path, parts: list[str]) -> None:
    agents: list[Agent] = [Ours(install(work / "core", PROJECT)), Peer(install(work / "peer", PEER))]
    report("installed size", "MB", [(size_mb(work / "core"), size_mb(work / "peer"))])
    tiny = write_repo(folder / "tiny")
    for agent in agents:  # Warms the disk cache, and ours of environments.
        await solve(agent, tiny, SHORT)
    if "solve" in parts:
        title, shown = f"{USUAL_STEPS} steps", ("start-up, s", "step, ms", "whole run, s")
        await compare(title, agents, ROUNDS, lambda agent: solve(agent, tiny, USUAL_STEPS), *shown)
        await compare(title, agents, LONG_ROUNDS, lambda a: solve(a, tiny, USUAL_STEPS, sample_every=0.1), "memory, MB")
    if "large" in parts:
        await compare_first_steps(agents, large_repository(large, work, 1), LONG_ROUNDS)
    if "larger" in parts:
        await compare_first_steps(agents, large_repository(large, work, 10), LONG_ROUNDS)
    if "batch" in parts or "tenfold" in parts:
        graders = [Ours(install(work / "swebench", f"{PROJECT}[swebench]")), agents[1]]
        for agent in graders:
            await batch(agent, 1, SHORT)
    if "batch" in parts:
        title, shown = f"{TASKS} tasks of {USUAL_STEPS} steps", ("whole run, s", "memory, MB")
        await compare(title, graders, LONG_ROUNDS, lambda agent: batch(agent, TASKS, USUAL_STEPS), *shown)
    if "tenfold" in parts:
        steps, shown = 10 * USUAL_STEPS, ("whole run, s", "memory, MB")
        await compare(f"{steps} steps", agents, 1, lambda a: solve(a, tiny, steps, sample_every=1), "step, ms", *shown)
        await compare(f"{10 * TASKS} tasks of 8 steps", graders, 1, lambda a: batch(a, 10 * TASKS, 8), *shown)


def main() -> None:
    large, work = (Path(word).resolve() for word in sys.argv[1:3])
    with tempfile.TemporaryDirectory() as name:
        homes = {key: f"{name}/{key}" for key in ("CTXAGENT_HOME", "MSWEA_GLOBAL_CONFIG_DIR", "HF_HOME")}
        os.environ |= homes | PEER_VARIABLES | {"OPENAI_API_KEY": "none", "HF_HUB_OFFLINE": "1"}
        asyncio.run(measure(large, work, Path(name), sys.argv[3:] or ["solve", "large", "larger", "batch", "tenfold"]))


if __name__ == "__main__":
    main()
