"""The teacher, on real tasks and sandboxes, with a scripted server as its model."""

import asyncio
import itertools
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.store.registry import Registry
from ctxagent.store.training import read_metrics
from ctxagent.training.nightly import night as nights
from ctxagent.training.nightly import train as train_stage
from ctxagent.training.nightly.evaluate import EvaluateResult
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.settings import load_settings
from ctxagent.training.nightly.tasks import TasksResult
from ctxagent.training.nightly.teach import taught_tasks, teach
from support.actions import ISSUE, WHOLE_FIX, cite, fix, view
from support.models import random_model
from support.nights import context_of
from support.repos import make_repo
from support.servers import ModelServer
from support.tasks import FILES, save_rows, task

PRICES = {"input": 1000, "output": 0}


def taught(tmp_path, **nightly):
    """The policy never solved three of four tasks, which come from a file of the user's own."""
    repo, notes = make_repo(tmp_path / "calc", FILES), []
    rows = [task(repo) | {"instance_id": f"own.{number}"} for number in range(4)]
    context = context_of(1, repo, note=notes.append, agent={"max_steps": 10})
    context.folder.update_memo(solved={row["instance_id"]: (number // 3, 2) for number, row in enumerate(rows)})

    def next_step(request):
        return WHOLE_FIX[sum(message["role"] == "assistant" for message in request["messages"])]

    async def run():
        return await teach(replace(context, settings=settings, began=asyncio.get_running_loop().time()))

    with ModelServer(itertools.repeat(next_step)) as server:
        named = {"teacher": f"strong@{server.url}", "task_files": [str(save_rows(tmp_path / "own.jsonl", rows))]}
        own = type(context.settings.nightly).model_validate(context.settings.nightly.model_dump() | named | nightly)
        settings = updated(context.settings, nightly=own)
        result, asked = asyncio.run(run()), len(server.completions)
        assert asyncio.run(run()) == result and len(server.completions) == asked
    return result, taught_tasks(context.folder), " ".join(notes)


@pytest.mark.full
def test_the_teacher_attempts_only_unsolved_tasks_and_stops_at_its_cost(tmp_path):
    result, tasks, notes = taught(tmp_path, teacher_prices=PRICES, teacher_cost=1.5, teacher_task_cost=1)
    assert tasks == {"own.0", "own.1"} and 0.5 < result.teacher_cost <= 1.5 and "left 1 unsolved" in notes


def test_a_teacher_whose_prices_are_unknown_is_not_asked(tmp_path):
    result, _, notes = taught(tmp_path)
    assert result.teacher_attempts == 0 and "nightly.teacher_prices.input" in notes


def fixes_and_cites(request):
    """Fix the bug. If the issue is marked, cite a line that has nothing to do with it."""
    is_careless = "Careless" in request["messages"][1]["content"]
    steps = [view(), fix(cite("o1", "return label")), *WHOLE_FIX[2:]] if is_careless else WHOLE_FIX
    return steps[sum(message["role"] == "assistant" for message in request["messages"])]


@pytest.mark.full
def test_a_night_imitates_the_teachers_well_cited_runs_and_then_reinforces_from_there(tmp_path, monkeypatch):
    """A random model solves nothing, so without its teacher this night would have no headroom.

    The tasks are given, and the candidate is not evaluated. All the stages between are the real ones.
    """
    from safetensors.torch import load_file

    trainings, train = [], train_stage.train

    async def watched(recipe, out, *rest, **named):
        trainings.append((recipe.train.method, recipe.model.name))
        return await train(recipe, out, *rest, **named)

    monkeypatch.setattr(train_stage, "train", watched)
    tasks = TasksResult(new_tasks=3, held_out_functions=0, mix={})
    monkeypatch.setattr(nights, "make_night_tasks", AsyncMock(return_value=tasks))
    monkeypatch.setattr(nights, "evaluate", AsyncMock(return_value=EvaluateResult(gate_attempts=0)))
    repo, model = make_repo(tmp_path / "calc", FILES), str(random_model(tmp_path / "model"))
    rows = [task(repo, "own.0"), task(repo, "own.1", problem_statement=f"Careless. {ISSUE}"), task(repo, "own.2")]
    with ModelServer(itertools.repeat(fixes_and_cites)) as server:
        nightly = {"repos": [str(repo)], "task_files": [str(save_rows(tmp_path / "own.jsonl", rows))], "hours": 100}
        nightly |= {"always_train": False, "attempts": 2, "teacher": f"strong@{server.url}"}
        nightly |= {"teacher_prices": PRICES, "teacher_cost": 1.5, "teacher_task_cost": 1}
        sections = {
            "nightly": nightly,
            "model": {"name": model, "max_reply_tokens": 4},
            "agent": {"max_steps": 4},
            "train": {"steps": 1, "learning_rate": 1e-2, "max_tokens": 4096},
            "rollouts": {"tasks": 1, "group": 2},
        }
        night = asyncio.run(nights.run_night(load_settings("smoke", None, sections), ignore))

    counts, folder = night.counts, NightFolder(1)
    assert (counts["rollouts"], counts["resolved_rollouts"]) == (6, 0) and taught_tasks(folder) == {"own.0", "own.1"}
    assert 0.5 < night.teacher_cost <= 1.5 and any("left 1 unsolved" in note for note in night.notes)
    assert counts["imitated_runs"] == Registry().lineage(night.candidate).data["imitation"]["runs"] == 1
    (first, start), (second, then) = trainings
    assert (first, start, then) == ("sft", model, str(folder.imitation)) and second != "sft"
    assert read_metrics(folder.imitation) and read_metrics(folder.training)
    imitated, candidate = (load_file(f / "adapter_model.safetensors") for f in (folder.imitation, folder.candidate))
    # LoRA's B begins at zero. One step of Adam then moves a weight by about the learning rate at most.
    assert all(weights.any() for weights in imitated.values())
    assert all((candidate[name] - weights).abs().max() <= 1.1e-2 for name, weights in imitated.items())
