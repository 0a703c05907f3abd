"""The `tasks` stage: making tasks from the repositories. Held-out tasks have a file that training never reads."""

import asyncio
import contextlib
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import NoReturn

from ctxagent.agent.events import Event
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import CtxagentError, InputError, ModelError, SandboxError
from ctxagent.common.events import Notice, ignore
from ctxagent.common.records import updated
from ctxagent.common.text import redact, without_credentials
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.evals.tasks.making.make import NoCommitsError, make_tasks
from ctxagent.evals.tasks.making.repository import open_source
from ctxagent.evals.tasks.making.search import MIX, MakeOptions
from ctxagent.evals.tasks.making.task_file import open_task_file
from ctxagent.evals.tasks.splits import is_evaluation_task
from ctxagent.store.config import Config
from ctxagent.store.night import nightly_root, read_ledger
from ctxagent.store.pair import Split
from ctxagent.store.records import write_lines
from ctxagent.store.registry import Registry
from ctxagent.store.task import Task, TaskKind
from ctxagent.training.nightly.context import NightContext, SkipNight, StageResult
from ctxagent.training.nightly.curriculum import next_mix
from ctxagent.training.nightly.following import outdated, relocated
from ctxagent.training.nightly.settings import NightSettings, PromotionConfig, named_model, repo_name
from ctxagent.training.practice.build import Practice

# With fewer functions than this in `dev`, `test` is held out beside it.
ENOUGH_FUNCTIONS = 30
NIGHTS_IN_MIX = 3
RECENT_FIXES_A_NIGHT = 20


class TasksResult(StageResult):
    """`new_tasks` counts the training tasks that no earlier night has tried. `mix` is each kind's intended share."""

    new_tasks: int
    held_out_functions: int
    mix: dict[str, float]


async def make_night_tasks(context: NightContext) -> TasksResult:
    """Bring the held-out set up to date, and if it can support a promotion, add tonight's training tasks."""
    settings, nightly = context.settings, context.settings.nightly
    _own_tasks(settings)  # So that a wrong name is found at once.
    await asyncio.to_thread(_follow_repositories, context)
    async with _with_issue_writer(context) as maker:
        await _fill_held_out(maker)
        functions = _functions(held_out_tasks(settings))
        if functions < settings.gate.least_functions:
            _too_few_functions(context, functions, maker.problems)
        tried = {name for night in context.folder.earlier() for name in night.memo().solved}
        rates = [night.kinds for night in read_ledger() if night.kinds and night.number < context.night.number]
        mix = next_mix(nightly.kinds, rates[-NIGHTS_IN_MIX:])
        if not context.given:
            await _add_recent_fixes(maker)
            old = Counter(task.repo for task in _read(settings, ["train"]) if task.instance_id in tried)
            options = MakeOptions(nightly.tasks, per_function=nightly.per_function, splits=["train"], mix=mix)
            await maker.make(_task_file(["train"]), options, old, steps_left=1)
    await general_tasks(context)  # So that a wrong name is found before training.
    if not (tasks := training_tasks(settings)) and not context.given:
        _stop(maker.problems, "No training task could be made.", "It takes tested functions.")
    new = sum(task.instance_id not in tried for task in tasks)
    return TasksResult(
        new_tasks=new, held_out_functions=functions, mix={str(kind): share for kind, share in mix.items()}
    )


def training_tasks(settings: NightSettings) -> list[Task]:
    """Read the training tasks that nights have made from these repositories, in turns with the user's own."""
    in_turns = zip_longest(_read(settings, ["train"]), _own_tasks(settings))
    return list({task.instance_id: task for task in chain.from_iterable(in_turns) if task}.values())


def held_out_tasks(settings: NightSettings) -> list[Task]:
    """Read the tasks on which a candidate must be better than the incumbent. Weak ones could be won by cheating."""
    gate = settings.gate
    tasks = _strong(_read(settings, gate.splits or ["dev"]))
    if not gate.splits and _needs_test_split(tasks, gate):
        tasks = tasks[: gate.tasks // 2] + _strong(_read(settings, ["test"]))
    return tasks


def recent_fixes(context: NightContext, policy: str | None) -> list[Task]:
    """Read the tasks from commits that are later than a version's training, or for None, than the first night."""
    since, tasks = _trained_at(policy), _strong(_read(context.settings, ["recent"]))
    return [task for task in tasks if task.origin and (task.origin.committed_at or since) > since]


async def general_tasks(context: NightContext) -> list[Task]:
    """Read the tasks from elsewhere on which a candidate must not be worse. A copy keeps them the same every night."""
    source, count = context.settings.gate.general, context.settings.gate.general_tasks
    copy = _general_file(context.settings)
    if not copy.exists():
        if source == "practice":
            source = str(await Practice(count, context.settings, context.listener).tasks("dev"))
        if not (tasks := list(TaskSet(source, Selection(limit=count)))):
            raise InputError(f"`gate.general` names {source}, which holds no usable task. Name another.")
        write_lines(copy, tasks)
    return list(TaskSet(str(copy)))


@dataclass
class _Maker:
    """Makes tasks from each repository in turn. One that is broken must not stop the others."""

    context: NightContext
    config: Config
    model_writes_issues: bool
    problems: list[CtxagentError] = field(default_factory=list)

    async def make(self, file: Path, options: MakeOptions, kept: Mapping[str, int], steps_left: int) -> None:
        """Share `options.count` equally among the repositories, on top of the tasks that each has `kept`."""
        context, nightly = self.context, self.context.settings.nightly
        options = replace(options, test_cmd=nightly.test_cmd, model_writes_issues=self.model_writes_issues)
        for done, repo in enumerate(nightly.repos):
            what = f"making {file.stem} tasks of {repo_name(repo)}"
            count = kept.get(repo_name(repo), 0) + math.ceil(options.count / len(nightly.repos))
            try:
                async with context.time_limit("tasks", what, parts=len(nightly.repos) * steps_left - done):
                    await make_tasks(repo, file, replace(options, count=count), self.config, partial(self._show, what))
            except NoCommitsError as error:
                if not options.since:
                    self._note(repo, error)
            except (InputError, SandboxError, ModelError) as error:
                self._note(repo, error)

    def _note(self, repo: str, error: CtxagentError) -> None:
        self.problems.append(error)
        self.context.note(
            f"No new tasks from {without_credentials(repo)}: {redact(str(error), self.config.model.secrets)}"
        )

    def _show(self, what: str, event: Event) -> None:
        if isinstance(event, Notice):
            self.context.status(f"{what.capitalize()}: {event.text}")


@contextlib.asynccontextmanager
async def _with_issue_writer(context: NightContext) -> AsyncIterator[_Maker]:
    settings, writer = context.settings, context.settings.nightly.issue_writer
    if writer == "policy" and context.host.endpoint:
        async with context.host.sampling(context.model_of(context.night.incumbent), settings.model) as model:
            yield _Maker(context, updated(settings, model=model), True)
    elif writer in ("policy", "none"):
        yield _Maker(context, settings, False)
    else:
        yield _Maker(context, updated(settings, model=named_model(writer)), True)


async def _fill_held_out(maker: _Maker) -> None:
    settings, gate = maker.context.settings, maker.context.settings.gate
    # A combined task shares its bugs with others, and the promotion test takes functions to be independent.
    kinds: list[TaskKind] = [kind for kind in settings.nightly.kinds if kind != "combined"] or ["procedural"]
    mix = {kind: MIX[kind] for kind in kinds}

    async def fill(splits: Collection[Split], count: int, steps_left: int) -> None:
        await maker.make(_task_file(splits), MakeOptions(count, per_function=1, splits=splits, mix=mix), {}, steps_left)

    if gate.splits:
        return await fill(gate.splits, gate.tasks, 2)
    await fill(["dev"], math.ceil(gate.tasks / 2), 3)
    if _needs_test_split(_strong(_read(settings, ["dev"])), gate):
        return await fill(["test"], gate.tasks // 2, 2)
    return await fill(["dev"], gate.tasks, 2)


async def _add_recent_fixes(maker: _Maker) -> None:
    context = maker.context
    if context.night.number > 1 and "history" in context.settings.nightly.kinds:
        options = MakeOptions(
            RECENT_FIXES_A_NIGHT, "history", splits=["train"], since=_trained_at(context.night.incumbent)
        )
        kept = Counter(task.repo for task in _read(context.settings, ["recent"]))
        await maker.make(_task_file(["recent"]), options, kept, steps_left=3)


def _trained_at(policy: str | None) -> datetime:
    return Registry().lineage(policy).created_at if policy else read_ledger()[0].started_at


def _needs_test_split(dev: list[Task], gate: PromotionConfig) -> bool:
    """A set of few tasks cannot reach many functions, so a quarter of its size counts as enough."""
    return _functions(dev) < max(gate.least_functions, min(ENOUGH_FUNCTIONS, gate.tasks // 4))


def _too_few_functions(context: NightContext, functions: int, problems: list[CtxagentError]) -> None:
    lack = (
        f"No candidate can be promoted yet: that takes {context.settings.gate.least_functions} held-out functions, and "
        f"there are {functions}."
    )
    cure = "About 60 tested functions give enough, so add tests or repositories."
    if (gate := context.settings.gate).tasks < gate.least_functions:
        cure = f"Raise `gate.tasks`, which is {gate.tasks}."
    if context.given or context.settings.nightly.always_train:
        context.note(f"{lack} {cure}")
    else:
        _stop(problems, lack, f"{cure} To train all the same, set `nightly.always_train`.")


def _stop(problems: list[CtxagentError], what: str, cure: str) -> NoReturn:
    if broken := next((error for error in problems if not isinstance(error, InputError)), None):
        raise broken
    raise SkipNight(f"{what} {problems[0] if problems else cure}")


def _follow_repositories(context: NightContext) -> None:
    """Follow checkouts that moved, and retire the held-out tasks that no longer stand for today's code."""
    settings, sources = context.settings, []
    for repo in settings.nightly.repos:
        with contextlib.suppress(InputError):  # Making its tasks will report it.
            sources.append(open_source(repo, nightly_root(), ignore))
    held_out: list[Collection[str]] = [settings.gate.splits] if settings.gate.splits else [["dev"], ["test"]]
    for splits in (splits for splits in [*held_out, ["train"], ["recent"]] if _read(settings, splits)):
        lines = (file := _task_file(splits)).read_text(encoding="utf-8").split("\n")
        tasks = [Task.model_validate_json(line) for line in lines if line.strip()]
        kept = relocated(tasks, {repo_name(repo): repo for repo in settings.nightly.repos})
        if gone := len(tasks) - len(kept):
            context.note(f"{gone} of {len(tasks)} {file.stem} tasks were dropped, since their commit is gone.")
        retired = {name for source in sources for name in outdated(kept, source)} if splits in held_out else set()
        if retired or kept != tasks:
            write_lines(file, [task for task in kept if task.instance_id not in retired])


def _general_file(settings: NightSettings) -> Path:
    source = settings.gate.general
    name = os.path.abspath(source) if source.endswith((".jsonl", ".json", ".parquet")) else source
    return nightly_root() / "tasks" / f"general-{digest_of_value((name, settings.gate.general_tasks), 12)}.jsonl"


def _own_tasks(settings: NightSettings) -> list[Task]:
    """Read `nightly.task_files`, without the general tasks and those of a held-out split."""
    tasks = []
    for source in settings.nightly.task_files:
        if not (own := [task for task in TaskSet(source) if not task.origin or task.origin.split == "train"]):
            raise InputError(f"`nightly.task_files` names {source}, which holds no usable training task. Remove it.")
        if task := next((task for task in own if is_evaluation_task(task.instance_id, task.repo)), None):
            raise InputError(
                f"{source} holds {task.instance_id}, which is an evaluation task. A night never trains on those."
            )
        tasks += own
    general = _general_file(settings)
    guards = {task.instance_id for task in TaskSet(str(general))} if tasks and general.exists() else set()
    return [task for task in tasks if task.instance_id not in guards]


def _strong(tasks: list[Task]) -> list[Task]:
    return [task for task in tasks if not (task.origin and task.origin.weak)]


def _functions(tasks: list[Task]) -> int:
    return len({(task.repo, task.origin.function) for task in tasks if task.origin})


def _read(settings: NightSettings, splits: Collection[str]) -> list[Task]:
    with open_task_file(path := _task_file(splits)) as file:  # It drops a last line that a kill cut short.
        repos = set(map(repo_name, settings.nightly.repos))
        return [task for task in TaskSet(str(path)) if task.repo in repos] if file.ids else []


def _task_file(splits: Collection[str]) -> Path:
    return nightly_root() / "tasks" / f"{'-'.join(sorted(set(splits)))}.jsonl"
