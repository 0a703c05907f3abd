"""`ctxagent tasks`. What only one command needs is imported when that command runs."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT, flag, option
from ctxagent.cli.output import print_error
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import reported_errors, run_interruptibly
from ctxagent.common.text import counted, printable
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.evals.tasks.making.make import MakeSummary, make_tasks
from ctxagent.evals.tasks.making.search import KindOption, MakeOptions
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.store.pair import Split


def make(
    repo: Annotated[str, Argument(metavar="REPO", help="A folder, or a git URL.")],
    out: Annotated[Path, option("FILE", "The JSON Lines file that the tasks are appended to.", OUTPUT)],
    count: Annotated[int, option("N", "Stop when FILE has N tasks of REPO.", min=1)] = MakeOptions.count,
    kind: Annotated[KindOption, option(None, "Make tasks of one kind, in place of a mix of all.")] = MakeOptions.kind,
    seed: Annotated[int, option("N", "Picks which bugs are tried first. Ids and splits do not depend on it.")] = 0,
    per_function: Annotated[
        int, option("N", "Put N bugs into a function before the next one has its turn.", min=1, max=10)
    ] = MakeOptions.per_function,
    test_cmd: Annotated[
        str | None, option("CMD", "`pytest ...`, or any command that writes JUnit XML to /tmp/junit.xml.")
    ] = None,
    test_timeout: Annotated[
        float, option("S", "The time limit for one run of all the tests.", min=1, max=1e6)
    ] = MakeOptions.test_timeout,
    commits: Annotated[
        int, option("N", "Look for fixes in the last N commits.", min=1, max=10**9)
    ] = MakeOptions.commits,
    jobs: Annotated[
        int, option("N", "How many sandboxes run at once.", min=1, show_default="the cores, up to 8")
    ] = MakeOptions.jobs,
    base_url: options.BaseUrl = None,
    model: Annotated[str | None, option("NAME", "The endpoint's model, to write the issues.", MODEL)] = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make training tasks from REPO: bugs in code that its tests cover, and real fixes from its history.

    Run it again to resume. Exits 0 when FILE has tasks of REPO, 1 when none could be made, 2 on bad input,
    and 3 when the sandbox or the model server fails.
    """
    with reported_errors(as_json=as_json):
        config = options.read_config(
            config_file,
            settings,
            model={"base_url": base_url, "name": model},
            sandbox={"kind": sandbox},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret},
        )
        wanted = MakeOptions(
            count, kind, seed, test_cmd, test_timeout, commits, jobs, bool(base_url or model), per_function
        )
        with ProgressDisplay(config.model.secrets) as progress:
            made = run_interruptibly(make_tasks(repo, out, wanted, config, progress))
    print(json.dumps(dataclasses.asdict(made)) if as_json else printable(_summary(made)))
    raise typer.Exit(0 if made.total else 1)


def _summary(made: MakeSummary) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    lines = [f"Made {made.made} new tasks in {made.seconds:.0f} s."]
    if made.total:
        lines.append(f"{made.out} has {made.total} from {counted(made.functions, 'function')} of {made.repo}.")
        lines += [f"  Kinds: {listed(made.kinds)}", f"  Splits: {listed(made.splits)}"]
    if made.weak:
        lines.append(f"  Weak: {made.weak}. A patch could pass these by hard-coding their tests' inputs.")
    if made.rejected:
        lines += ["Rejected:", *(f"{count:>6}  {reason}" for reason, count in made.rejected.items())]
    if made.status == "used_up":
        lines.append(f"{made.repo} is used up: every candidate has been tried. More tests or commits would give more.")
    elif not made.made:
        lines.append("For more, raise --count.")
    return "\n".join(lines)


def prepare(
    tasks: options.Tasks = "verified",
    instance: options.Instances = None,
    filters: options.Filters = None,
    split: options.Split = None,
    limit: options.Limit = None,
    disk_gb: Annotated[float | None, option("GB", "Begin no task once this much disk space is used.", min=0)] = None,
    workers: Annotated[int, option("N", "How many tasks are prepared at once.", min=1, max=256)] = 2,
    sandbox: options.Sandbox = None,
    platform: options.Platform = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Pull or build the tasks' environments ahead of a batch. Run it again to resume."""
    from ctxagent.evals.tasks.prepare import prepare_tasks

    with reported_errors(as_json=as_json), ProgressDisplay(status="Reading the tasks") as progress:
        config = options.read_config(config_file, settings, sandbox={"kind": sandbox, "platform": platform})
        task_set = TaskSet(tasks, Selection(instance or (), filters or (), split, limit))
        ids, problems = task_set.check()
        for problem in problems:
            progress.outcome(problem)
        progress.count("Preparing", 0, len(ids))
        with contextlib.closing(open_backend(config.sandbox)) as backend:
            bench = Workbench(backend, config.environment, progress.status)
            budget = None if disk_gb is None else disk_gb * 1e9
            prepared = run_interruptibly(
                prepare_tasks(task_set, bench, budget=budget, workers=workers, done=progress.advance)
            )
    for name, reason in prepared.failed.items():
        print_error(f"{name}: {reason}")
    if as_json:
        print(json.dumps(dataclasses.asdict(prepared)))
    else:
        skipped = f" {len(prepared.over_budget)} were left out for --disk-gb." if prepared.over_budget else ""
        print(f"{len(prepared.ready)} of {len(ids)} tasks are ready, in {prepared.bytes / 1e9:.1f} GB.{skipped}")
    raise typer.Exit(3 if prepared.failed else 0 if ids else 2)


def practice(
    split: Annotated[Split, option(None, "The split. `test` has functions and wordings that no other has.")] = "test",
    functions: Annotated[int | None, option("N", "Use at most N functions. By default all.", min=1)] = None,
    pairs: Annotated[bool, flag("--pairs", "Print the path of the split's pairs instead.")] = False,
    sandbox: options.Sandbox = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make the one-line bugs that the small presets train on, once, and print the path of their file."""
    from ctxagent.training.practice.build import ALL_FUNCTIONS, Practice

    with reported_errors(as_json=as_json):
        config = options.read_config(config_file, settings, sandbox={"kind": sandbox})
        with ProgressDisplay() as progress:
            data = Practice(functions or ALL_FUNCTIONS, config, progress)
            path = run_interruptibly(data.pairs(split) if pairs else data.tasks(split))
    print(json.dumps({"out": str(path)}) if as_json else printable(str(path)))
