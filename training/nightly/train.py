"""The `train` stage: imitating accepted runs and the teacher's, and then ContextRL on tasks and pairs."""

import contextlib
import math
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from pydantic import Field

from ctxagent.agent.events import Event
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.extras import require
from ctxagent.common.files import remove_tree
from ctxagent.common.records import updated
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store.config import Config, ModelConfig
from ctxagent.store.config_sources import POLICY_CONFIG, with_trained_form
from ctxagent.store.pair import Pair, couples_of
from ctxagent.store.records import write_lines
from ctxagent.store.registry import Registry, file_digests
from ctxagent.store.training import CHOSEN_NAME, Chosen, StepMetrics, read_info, read_metrics, write_chosen
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.checks import check_hardware
from ctxagent.training.data.load import NothingToTrainOn
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.distil import choose_runs
from ctxagent.training.nightly.adapter_files import copy_adapter, is_whole
from ctxagent.training.nightly.collect import kept_runs, read_verdicts, rejected_runs
from ctxagent.training.nightly.context import NightContext, SkipNight, StageResult
from ctxagent.training.nightly.curriculum import (
    MOST_GROUPS_A_TASK,
    Solved,
    choose_tasks,
    lack_of_headroom,
    latest_results,
    with_replay,
)
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.host import Host
from ctxagent.training.nightly.mine import MineResult, accuracies, read_mined_pairs
from ctxagent.training.nightly.settings import NightSettings
from ctxagent.training.nightly.tasks import training_tasks
from ctxagent.training.nightly.teach import taught_tasks
from ctxagent.training.pairs.audit import without_shortcuts
from ctxagent.training.starting_model import starting_model
from ctxagent.training.train import train

MIN_TASKS = 4
# What the morning report draws of training, whose own folder is soon pruned.
_CURVES = ("reward", "rollouts/", "selection/", "grad_norm/")


class TrainStageResult(StageResult):
    """`candidate_files` holds the SHA-256 of each file of the candidate. A step that did not end counts nothing."""

    candidate_files: dict[str, str]
    accepted_runs: int | None = None
    runs_chosen_by_the_judge: int | None = None
    imitated_runs: int | None = None
    training_tasks: int | None = None
    training_pairs: int | None = None
    audits: dict[str, dict[str, float]] = Field(default_factory=dict)
    curves: list[StepMetrics] = Field(default_factory=list)


def check_training_fits(settings: NightSettings, model: str, host: Host) -> None:
    """Try the GPU and weigh the memory before the night begins, since training comes hours later."""
    require("trl", "train")
    from ctxagent.training.memory import check_memory  # Late, since it needs that extra.

    recipe = settings.recipe(model={"name": model}, rollouts={"sampler": "server" if host.endpoint else "local"})
    with _training_gpus(settings, host):
        check_hardware(recipe)
        check_memory(recipe, starting_model(recipe), host.training_share)


async def train_candidate(context: NightContext, mined: MineResult | None) -> TrainStageResult:
    """Write the candidate: the given adapter, the trained one, or the last checkpoint if time runs out."""
    folder, parent = context.folder, context.model_of(context.night.parent)
    if given := context.given:
        copy_adapter(given, folder.candidate, given if (given / POLICY_CONFIG).is_file() else Path(parent))
        return TrainStageResult(candidate_files=file_digests(folder.candidate))
    counts: dict[str, int] = {}
    async with context.time_limit("train", "training"):
        if not (folder.chosen / CHOSEN_NAME).exists():
            runs, counts = await choose_runs_to_imitate(context)
            write_chosen(folder.chosen, runs)
        counts |= await _imitate(context, parent)
        counts |= await _reinforce(context, str(_weights_in(folder.imitation) or parent))
    if not (weights := _weights_in(folder.training) or _weights_in(folder.imitation)):
        raise SkipNight("The time budget ran out before training had a checkpoint. Raise --hours.")
    form = TrainingFolder(folder.training if weights.is_relative_to(folder.training) else folder.imitation).form
    trained = Config(agent=context.settings.agent, model=ModelConfig(actions=form or "auto"))
    copy_adapter(weights, folder.candidate, Path(parent), trained)
    audits = mined.audits if mined else {}
    if counts.get("training_pairs"):
        audits = audits | {"trained": accuracies(cast("Iterator[Pair]", read_pairs(str(folder.training_pairs))))}
    curves = [
        updated(step, values={name: value for name, value in step.values.items() if name.startswith(_CURVES)})
        for step in read_metrics(folder.training)
    ]
    return TrainStageResult(candidate_files=file_digests(folder.candidate), audits=audits, curves=curves, **counts)


async def choose_runs_to_imitate(context: NightContext) -> tuple[list[Chosen], dict[str, int]]:
    """Choose real runs, and count them. They have no hidden tests, so a user's verdict or the judge's stands in.

    An accepted run is new until a night in the parent's lineage has imitated it. Then it is only replayed.
    """
    folder, nightly, verdicts = context.folder, context.settings.nightly, read_verdicts(context.folder)
    imitated = {name for night in _nights_behind(context.night.parent) for name in night.memo().imitated}
    accepted = [run for run in kept_runs(folder.so_far()) if verdicts.get(run.name) == "accept"]
    new, old = [run for run in accepted if run.name not in imitated], [run for run in accepted if run.name in imitated]
    folder.update_memo(imitated=[run.name for run in new])
    replayed = with_replay([], old, round(len(new) * nightly.replay), nightly.replay, random.Random(context.seed))
    chosen, counts = [Chosen(run=str(run), by="feedback") for run in new + replayed], {"accepted_runs": len(new)}
    unlabelled = [run for run in kept_runs([folder]) if run.name not in verdicts]
    if nightly.judge and unlabelled:
        judged = await _ask_judge(context, unlabelled)
        return chosen + judged, counts | {"runs_chosen_by_the_judge": len(judged)}
    return chosen, counts


def _nights_behind(policy: str | None) -> Iterator[NightFolder]:
    """Yield the nights that made this version and its ancestors."""
    while policy:
        lineage = Registry().lineage(policy)
        if lineage.night:
            yield NightFolder(lineage.night)
        policy = lineage.parent


async def _ask_judge(context: NightContext, runs: list[Path]) -> list[Chosen]:
    """Choose the best run on each issue, if it is good enough. By default the served policy is the judge."""
    settings, issues = context.settings, defaultdict(list)
    for run in runs:
        start = read_trajectory(run).start
        issues[start.tree, start.issue].append(run)

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            (context.status if event.transient else context.note)(event.text)

    async with context.host.sampling(context.model_of(context.night.incumbent), settings.model) as model:
        return await choose_runs(list(issues.values()), Config(model=model, judge=settings.judge), show)


async def _imitate(context: NightContext, model: str) -> dict[str, int]:
    """Fine-tune on the chosen runs and on the teacher's resolved ones, if there are any, and count those used."""
    folder, data = context.folder, dict[str, list[str]](runs=[])
    if (folder.chosen / CHOSEN_NAME).stat().st_size:
        data["runs"].append(str(folder.chosen))
    if taught := taught_tasks(folder):  # With their tasks known, runs must also cite what the fix rests on.
        tasks = [task for task in training_tasks(context.settings) if task.instance_id in taught]
        data["runs"].append(str(folder.teacher))
        data["tasks"] = [str(write_lines(folder.work / "taught-tasks.jsonl", tasks))]
    if not data["runs"]:
        return {}
    try:
        used = await _train(context, model, {"method": "sft"}, data, folder.imitation)
    except NothingToTrainOn as error:
        context.note(f"No run was imitated. {str(error).partition('. ')[0]}.")
        return {}
    return {"imitated_runs": used["runs"]}


async def _reinforce(context: NightContext, model: str) -> dict[str, int]:
    """Train on tasks and pairs, and count them. They are chosen once, so that a resumed night meets the same data."""
    settings, folder = context.settings, context.folder
    tasks, pairs, method = folder.training_tasks, folder.training_pairs, settings.train.method
    if not tasks.exists():
        known = {task.instance_id: task for task in training_tasks(settings)}
        solved = {name: result for name, result in _solved(folder).items() if name in known}
        tonight = {name: solved[name] for name in folder.memo().solved if name in solved}
        if not settings.nightly.always_train and (lack := lack_of_headroom(tonight)):
            if not _weights_in(folder.imitation):
                raise SkipNight(lack)
            context.note(f"{lack} The candidate comes from imitation alone.")
            return {}
        write_lines(pairs, _choose_pairs(context))
        write_lines(tasks, [known[name] for name in _choose_tasks(context, solved)])
    if not (count := tasks.read_bytes().count(b"\n")):
        raise SkipNight("No attempt at a training task could be graded in time. Raise --hours.")
    if not pairs.stat().st_size and method != "grpo":
        context.note("There is no pair without a shortcut, so tonight trains with GRPO alone.")
        method = "grpo"
    steps = math.ceil(count * MOST_GROUPS_A_TASK / settings.rollouts.tasks) * settings.rollouts.steps
    if steps < settings.train.steps:
        context.note(f"Only {count} tasks are worth training on, so training is cut to {steps} steps.")
    changed = {"method": method, "steps": min(steps, settings.train.steps)}
    used = await _train(context, model, changed, {"tasks": [str(tasks)], "pairs": [str(pairs)]}, folder.training)
    return {"training_tasks": used["tasks"], "training_pairs": used["pairs"]}


def _solved(folder: NightFolder) -> Solved:
    """Give each task's last result. One whose teacher was imitated is taken to be sometimes solved by now."""
    taught = taught_tasks(folder) if _weights_in(folder.imitation) else ()
    return latest_results([*(night.memo().solved for night in folder.so_far()), dict.fromkeys(taught, (1, 2))])


def _choose_tasks(context: NightContext, solved: Solved) -> list[str]:
    settings = context.settings
    return choose_tasks(
        solved,
        context.folder.memo().solved,
        size=settings.train.steps // settings.rollouts.steps * settings.rollouts.tasks,
        least=max(MIN_TASKS, settings.rollouts.tasks),
        replay=settings.nightly.replay,
        chance=random.Random(context.seed),
    )


def _choose_pairs(context: NightContext) -> list[Pair]:
    """Choose tonight's pairs and some earlier ones, such that no predictor of the audit can answer them."""
    settings, folder, rejected = context.settings, context.folder, rejected_runs(context.folder)
    questions_per_pair = 2 if settings.selection.both_orders else 1
    size, chance = (
        max(2, settings.train.steps * settings.selection.pairs // questions_per_pair),
        random.Random(context.seed),
    )
    new, old = (list(couples_of(read_mined_pairs(nights, rejected))) for nights in ([folder], folder.earlier()))
    offered = [
        *new,
        *with_replay([], old, round(len(new) * settings.nightly.replay) or size, settings.nightly.replay, chance),
    ]
    chance.shuffle(offered)
    # Pairs that need a run's evidence are few beside the near neighbours, and may have half of the room.
    first = [mirrored for mirrored in offered if mirrored[0].kind == "evidence"][: math.ceil(size / 4)]
    return without_shortcuts({each[0].id: each for each in [*first, *offered]}.values(), size)


async def _train(
    context: NightContext, model: str, changed: dict[str, Any], data: dict[str, list[str]], out: Path
) -> dict[str, int]:
    """Run or resume `ctxagent train` from `model`, and return how much data of each kind it used."""
    # `model` may be a checkpoint, which does not say which form it knows.
    settings = with_trained_form(context.settings.model, Path(context.model_of(context.night.parent)))
    recipe = context.settings.recipe(
        model={**dict(context.host.connected(settings)), "name": model},
        train=changed | {"seed": context.seed},
        rollouts={"sampler": "server" if context.host.endpoint else "local"},
        data=data,
    )
    done = ""

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            context.status(f"Training{done}: {event.text}")

    def on_step(step: StepMetrics) -> None:
        nonlocal done
        done = f", {step.step} of {step.steps} steps done"

    _drop_damaged_weights(context, out)
    with _training_gpus(context.settings, context.host):
        trained = await train(recipe, out, show, on_step, resume_hint="Run the same command to finish the night.")
    return trained.counts


def _drop_damaged_weights(context: NightContext, out: Path) -> None:
    """Make training go on from the last checkpoint that is whole."""
    folder = TrainingFolder(out)
    try:
        info = read_info(out)
    except InputError:
        remove_tree(out)
        return
    if info and info.finished and not is_whole(out):
        context.note("The trained adapter was damaged, and is made again from its last checkpoint.")
        folder.save(updated(info, finished=False))
    while (checkpoint := folder.latest_checkpoint()) and not is_whole(checkpoint):
        context.note(f"The checkpoint {checkpoint.name} was damaged, and is trained again.")
        remove_tree(checkpoint)


def _weights_in(out: Path) -> Path | None:
    """Find the adapter of a training run, or its last checkpoint if it is unfinished."""
    info = read_info(out)
    weights = out if info and info.finished else TrainingFolder(out).latest_checkpoint()
    return weights if weights and is_whole(weights) else None


@contextlib.contextmanager
def _training_gpus(settings: NightSettings, host: Host) -> Iterator[None]:
    """Keep the training processes to their cards and their share of memory, through variables that they inherit."""
    gpus, before = settings.nightly.gpus, dict(os.environ)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
    if share := host.training_share:
        options = [before.get("PYTORCH_CUDA_ALLOC_CONF"), f"per_process_memory_fraction:{share:.2f}"]
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(filter(None, options))
    try:
        yield
    finally:
        for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"):
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)
