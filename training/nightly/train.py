"""Training tonight's candidate: imitation of chosen real runs, then ContextRL."""

import contextlib
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ctxagent.agent.events import Event
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.files import remove_tree
from ctxagent.common.records import updated
from ctxagent.store.config import Config
from ctxagent.store.config_sources import POLICY_CONFIG
from ctxagent.store.pair import Pair
from ctxagent.store.records import write_lines
from ctxagent.store.registry import Registry, digests
from ctxagent.store.training import CHOSEN_NAME, Chosen, StepMetrics, read_info, write_chosen
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.data.load import NothingToTrainOn
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.distil import choose_runs
from ctxagent.training.nightly import curriculum
from ctxagent.training.nightly.adapter_files import copy_adapter, is_whole
from ctxagent.training.nightly.collect import kept_runs, verdicts
from ctxagent.training.nightly.context import Skip, Tonight
from ctxagent.training.nightly.curriculum import with_replay
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.mine import mined_pairs, rejected_runs, task_pairs
from ctxagent.training.nightly.tasks import training_tasks
from ctxagent.training.recipe import Recipe
from ctxagent.training.train import train

LEAST_TASKS, LEAST_PAIRS = 4, 32


async def train_candidate(tonight: Tonight) -> None:
    """When time runs out, the last checkpoint is the candidate."""
    folder, parent = tonight.folder, tonight.model(tonight.record.parent)
    if not tonight.given:
        async with tonight.in_time("train", "training"):
            await _imitate(tonight, parent)
            await _reinforce(tonight, str(_weights_in(folder.imitation) or parent))
    if not (weights := tonight.given or _weights_in(folder.training) or _weights_in(folder.imitation)):
        raise Skip("The time budget ran out before training had a checkpoint. Raise --hours.")
    if tonight.given:
        copy_adapter(weights, folder.candidate, weights if (weights / POLICY_CONFIG).is_file() else Path(parent))
    else:
        copy_adapter(weights, folder.candidate, Path(parent), tonight.settings.agent)
    tonight.update(candidate_files=digests(folder.candidate))


async def _imitate(tonight: Tonight, model: str) -> None:
    chosen = tonight.folder.work / "chosen"
    if not (chosen / CHOSEN_NAME).exists():
        write_chosen(chosen, await runs_to_imitate(tonight))
    if (chosen / CHOSEN_NAME).stat().st_size:
        recipe = _recipe(tonight, model, {"runs": [str(chosen)]}, method="sft")
        try:
            tonight.count(imitated_runs=(await _train(tonight, recipe, tonight.folder.imitation))["runs"])
        except NothingToTrainOn as error:
            tonight.note(f"No real run was imitated. {str(error).partition('. ')[0]}.")


async def _reinforce(tonight: Tonight, model: str) -> None:
    """The data is chosen once, so that a resumed run meets the same."""
    folder, method = tonight.folder, tonight.settings.train.method
    tasks, pairs = folder.work / "training-tasks.jsonl", folder.work / "training-pairs.jsonl"
    if not tasks.exists():
        write_lines(pairs, _choose_pairs(tonight))
        known = {task.instance_id: task for task in training_tasks(tonight)}
        write_lines(tasks, [known[name] for name in _choose_tasks(tonight, set(known))])
    if not tasks.stat().st_size:
        raise Skip("No attempt at a training task could be graded in time. Raise --hours.")
    if not pairs.stat().st_size and method != "grpo":
        tonight.note("There is no pair, so tonight trains with GRPO alone.")
        method = "grpo"
    data = {"tasks": [str(tasks)], "pairs": [str(pairs)]}
    counts = await _train(tonight, _recipe(tonight, model, data, method), folder.training)
    tonight.count(training_tasks=counts["tasks"], training_pairs=counts["pairs"])


def _choose_tasks(tonight: Tonight, known: set[str]) -> list[str]:
    settings, folder = tonight.settings, tonight.folder
    solved = curriculum.latest(night.memo().solved for night in [*folder.earlier(), folder])
    return curriculum.choose_tasks(
        {name: result for name, result in solved.items() if name in known},
        folder.memo().solved,
        size=settings.train.steps // settings.rollouts.steps * settings.rollouts.tasks,
        least=max(LEAST_TASKS, settings.rollouts.tasks),
        replay=settings.nightly.replay,
        chance=random.Random(tonight.seed),
    )


def _choose_pairs(tonight: Tonight) -> list[Pair]:
    settings, folder, rejected = tonight.settings, tonight.folder, rejected_runs(tonight)
    size = max(1, settings.train.steps * settings.selection.pairs // (1 + settings.selection.both_orders))
    new, old = list(mined_pairs([folder], rejected)), list(mined_pairs(folder.earlier(), rejected))
    pairs = curriculum.with_replay(new, old, size, settings.nightly.replay, random.Random(tonight.seed))
    return [*pairs, *islice(task_pairs(training_tasks(tonight)), max(0, min(size, LEAST_PAIRS) - len(pairs)))]


def _recipe(tonight: Tonight, model: str, data: dict[str, list[str]], method: str) -> Recipe:
    settings = tonight.settings
    return settings.recipe(
        model={**dict(tonight.host.reaching(settings.model)), "name": model},
        train={"method": method, "seed": tonight.seed},
        rollouts={"sampler": "server" if tonight.host.endpoint else "local"},
        data=data,
    )


async def _train(tonight: Tonight, recipe: Recipe, out: Path) -> dict[str, int]:
    done = ""

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            tonight.status(f"Training{done}: {event.text}")

    def on_step(step: StepMetrics) -> None:
        nonlocal done
        done = f", {step.step} of {step.steps} steps done"

    _drop_damage(tonight, out)
    with _on_its_own_gpus(tonight):
        trained = await train(recipe, out, show, on_step, resume_hint="Run the same command to finish the night.")
    return trained.counts


def _drop_damage(tonight: Tonight, out: Path) -> None:
    """Training goes on from the last checkpoint that is whole."""
    folder = TrainingFolder(out)
    try:
        info = read_info(out)
    except InputError:
        return remove_tree(out)
    if info and info.finished and not is_whole(out):
        tonight.note("The trained adapter was damaged, and is made again from its last checkpoint.")
        folder.save(updated(info, finished=False))
    while (checkpoint := folder.latest_checkpoint()) and not is_whole(checkpoint):
        tonight.note(f"The checkpoint {checkpoint.name} was damaged, and is trained again.")
        remove_tree(checkpoint)
    return None


def _weights_in(out: Path) -> Path | None:
    info = read_info(out)
    weights = out if info and info.finished else TrainingFolder(out).latest_checkpoint()
    return weights if weights and is_whole(weights) else None


@contextlib.contextmanager
def _on_its_own_gpus(tonight: Tonight) -> Iterator[None]:
    """The training processes inherit these variables."""
    nightly, before = tonight.settings.nightly, dict(os.environ)
    if nightly.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, nightly.gpus))
    if share := tonight.host.training_share:
        options = [before.get("PYTORCH_CUDA_ALLOC_CONF"), f"per_process_memory_fraction:{share:.2f}"]
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(filter(None, options))
    try:
        yield
    finally:
        for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(name, None)
            os.environ.update({name: before[name]} if name in before else {})


async def runs_to_imitate(tonight: Tonight) -> list[Chosen]:
    """A run is new until a night in tonight's lineage has imitated it. Then it is only replayed beside newer ones."""
    folder, said, replay = tonight.folder, verdicts(tonight), tonight.settings.nightly.replay
    runs = kept_runs([*folder.earlier(), folder])
    imitated = {name for night in _nights_behind(tonight.record.parent) for name in night.memo().imitated}
    accepted = [Chosen(run=str(run), by="feedback") for run in runs if said.get(run.name) == "accept"]
    new = [chosen for chosen in accepted if Path(chosen.run).name not in imitated]
    tonight.count(accepted_runs=len(new))
    old = [chosen for chosen in accepted if chosen not in new]
    folder.note(imitated=[Path(chosen.run).name for chosen in new])
    replayed = with_replay([], old, round(len(new) * replay), replay, random.Random(tonight.seed))
    unlabelled = [run for run in kept_runs([folder]) if run.name not in said]
    return (
        new + replayed + (await _judged(tonight, unlabelled) if tonight.settings.nightly.judge and unlabelled else [])
    )


def _nights_behind(policy: str | None) -> Iterator[NightFolder]:
    while policy:
        lineage = Registry().lineage(policy)
        if lineage.night:
            yield NightFolder(lineage.night)
        policy = lineage.parent


async def _judged(tonight: Tonight, runs: list[Path]) -> list[Chosen]:
    """The best run on each issue, if it is good enough. By default the served policy judges."""
    settings, issues = tonight.settings, defaultdict(list)
    for run in runs:
        start = read_trajectory(run).start
        issues[start.tree, start.issue].append(run)

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            (tonight.status if event.transient else tonight.note)(event.text)

    async with tonight.host.sampling(tonight.model(tonight.record.incumbent), settings.model) as model:
        chosen = await choose_runs(list(issues.values()), Config(model=model, judge=settings.judge), show)
    tonight.count(runs_chosen_by_the_judge=len(chosen))
    return chosen
