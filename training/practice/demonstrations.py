"""Runs that follow the reference fix. They go through the real loop, gate, proof and grader, like any other."""

from pathlib import Path
from typing import Any

from ctxagent.agent.events import Listener
from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.common.diffs import touched_paths
from ctxagent.common.events import Notice
from ctxagent.evals.batch.attempt import Job
from ctxagent.evals.batch.run import Batch
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store.config import AgentConfig, Config, Prices
from ctxagent.store.evaluation import Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Turn
from ctxagent.training.practice.tasks import changed_line, function_name

_WORKERS = 2
_TEST_TIMEOUT = 60


class Demonstrator:
    kind = "demonstration"
    model = "reference fix"
    sees_images = False
    backend = None

    def __init__(self, tasks: list[Task]) -> None:
        self._tasks = tasks
        self.window: int | None = None
        self.prices: Prices | None = None

    async def act(self, history: History) -> Turn:
        task = next(task for task in self._tasks if f"\n{task.problem_statement}\n" in history.task)
        actions = _actions(task)
        text = text_form.format_action(*actions[min(len(history.steps), len(actions) - 1)])
        return Turn(text=text, calls=text_form.parse_calls(text), form="text")


def _actions(task: Task) -> list[tuple[str, dict[str, Any]]]:
    (path,) = touched_paths(task.patch)
    broken, sound = (line.strip() for line in changed_line(task) or ())
    return [
        ("view", {"path": path}),
        ("edit", {"path": path, "old": broken, "new": sound, "evidence": [{"source": "o1", "quote": broken}]}),
        ("bash", {"command": "pytest -q --tb=no"}),
        ("submit", {"summary": f"Fix {function_name(task)}.", "proof": "o3"}),
    ]


async def demonstrate(tasks: TaskSet, out: Path, config: Config, listener: Listener) -> None:
    """Write a batch folder with a run for each task, or resume one."""
    known, done = list(tasks), set()

    def count(outcome: Outcome) -> None:
        done.add(outcome.instance_id)
        listener(Notice(f"Demonstrations: {len(done)} of {len(known)}", transient=True))

    settings = Config(sandbox=config.sandbox, agent=AgentConfig(prompt="bare", max_steps=4))
    job = Job(settings, "ctxagent", _TEST_TIMEOUT, grading_network=False, out=out, for_training=True)
    await Batch(job, tasks, 1, _WORKERS, None, None, listener, lambda _: None, count, Demonstrator(known)).run()
