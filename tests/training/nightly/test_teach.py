"""The teacher, on real tasks and sandboxes, with a scripted server as its model."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from ctxagent.common.records import updated
from ctxagent.training.nightly.teach import taught_tasks, teach
from support.actions import WHOLE_FIX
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
