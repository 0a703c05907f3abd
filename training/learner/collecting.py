"""One batch of rollouts: the agent's real loop in real sandboxes, all at once."""

import asyncio
import contextlib
import signal
from typing import Any

from accelerate.utils import gather_object

from ctxagent.agent.events import ignore
from ctxagent.agent.policies.token_policy import Engine, Sampling
from ctxagent.evals.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch import Performer
from ctxagent.evals.batch_folder import BatchFolder
from ctxagent.evals.cluster import open_cluster
from ctxagent.evals.pool import run_pool
from ctxagent.store.evaluation import BatchInfo
from ctxagent.store.home import remove_tree
from ctxagent.store.trajectory import Tokens
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.data import TrainingData
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.learner.samplers import Current, current_weights
from ctxagent.training.recipe import Recipe
from ctxagent.training.rollout import Drought, Rollout, from_attempt, joined
from ctxagent.training.schedule import schedule

_LETTER = " ?[AB]"
_LETTER_TOKENS = 2


class Collector:
    def __init__(self, recipe: Recipe, data: TrainingData, folder: TrainingFolder) -> None:
        self._recipe = recipe
        self._data = data
        self._folder = folder
        self._groups = schedule(recipe, len(data.tasks))
        self._drought = Drought(recipe.rollouts.group)

    def __call__(self, trainer: Any, numbers: range) -> list[Rollout]:
        batch = BatchFolder(self._folder.rollouts / f"step-{trainer.state.global_step:06}")
        if trainer.is_world_process_zero():
            self._prepare(batch, trainer.state.global_step)
        trainer.accelerator.wait_for_everyone()
        rollouts = asyncio.run(self._collect(trainer, numbers, batch))
        group = self._recipe.rollouts.group
        of_tasks = [each for n, each in zip(numbers, rollouts, strict=True) if self._groups[n // group].kind == "task"]
        self._drought.check(gather_object([(each.fault, each.detail) for each in of_tasks]))
        self._folder.tell("status", "Learning from the rollouts")
        return rollouts

    def _prepare(self, batch: BatchFolder, step: int) -> None:
        """Rollouts of an interrupted batch are not reused: half an episode would not resume exactly."""
        earlier = sorted(self._folder.rollouts.glob("step-*"))
        older = [path for path in earlier if path < batch.root]
        for path in set(earlier) - set(older[::-1][: max(0, self._recipe.rollouts.keep - 1)]):
            remove_tree(path)
        batch.root.mkdir(parents=True)
        batch.begin(BatchInfo(model=f"{self._folder.root.name}, step {step}", harness="ctxagent", settings={}))

    async def _collect(self, trainer: Any, numbers: range, batch: BatchFolder) -> list[Rollout]:
        done: dict[int, Rollout] = {}
        async with contextlib.AsyncExitStack() as stack:
            # As a cancellation, Ctrl-C lets each episode remove its sandboxes.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
            current = await stack.enter_async_context(current_weights(trainer, self._recipe, self._folder))
            performer = await stack.enter_async_context(self._performer(current))

            async def roll_out(number: int) -> None:
                kind, place = self._groups[number // self._recipe.rollouts.group]
                if kind == "question":
                    done[number] = await self._answer(place, number, current.engine)
                else:
                    done[number] = await self._solve(Attempt(self._data.tasks[place], number + 1), performer, batch)
                if trainer.is_world_process_zero():
                    self._folder.tell("status", f"Rollouts: {len(done)} of {len(numbers)}")

            await run_pool(numbers, roll_out, self._recipe.rollouts.workers)
        return [done[number] for number in numbers]

    def _performer(self, current: Current) -> contextlib.AbstractAsyncContextManager[Performer]:
        settings = self._recipe.rollouts
        job = Job(current.config, "ctxagent", settings.test_timeout, grading_network=False, out=self._folder.root)
        if settings.ray:
            return open_cluster(settings.ray, job, current.config.model.name or "")
        return open_worker(job, ignore, current.policy)

    async def _solve(self, attempt: Attempt, performer: Performer, batch: BatchFolder) -> Rollout:
        folder = batch.attempt(attempt.task.instance_id, attempt.number)
        outcome = await performer.perform(attempt, folder)
        batch.save(outcome)
        trajectory = read_trajectory(folder) if outcome.is_graded else None
        return from_attempt(attempt.task, outcome, trajectory, self._recipe.rollouts.grounding_weight)

    async def _answer(self, position: int, number: int, engine: Engine) -> Rollout:
        """For `da-rl`. The answer is held to a letter, as an agent's turn is held to an action."""
        seed, questions = self._recipe.train.seed, self._data.questions
        ids, correct = questions.at(position, seed, both_orders=self._recipe.selection.both_orders)
        answer = await engine.sample(list(ids), Sampling(_LETTER_TOKENS, _LETTER, seed=seed + number))
        reward = float(any(token in questions.letters[correct] for token in answer.ids))
        turn = Tokens(offset=0, context=list(ids), sampled=answer.ids, logprobs=answer.logprobs)
        return joined([turn], reward, {"right_letter": reward})
