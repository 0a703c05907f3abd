"""One batch of rollouts: the agent's real loop in real sandboxes, or replies to visual questions, all at once."""

import asyncio
import contextlib
import signal
from typing import Any

from accelerate.utils import gather_object

from ctxagent.agent.events import ignore
from ctxagent.agent.policies.token_policy import Sampling
from ctxagent.evals.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch import Performer
from ctxagent.evals.batch_folder import BatchFolder
from ctxagent.evals.cluster import open_cluster
from ctxagent.evals.pool import run_pool
from ctxagent.store.evaluation import BatchInfo
from ctxagent.store.home import remove_tree, write_atomically
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.data import TrainingData
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.learner.answering import Answered, answer_letter, answer_question
from ctxagent.training.learner.samplers import Current, current_weights
from ctxagent.training.recipe import Recipe
from ctxagent.training.rollout import Drought, Rollout, from_attempt
from ctxagent.training.schedule import schedule
from ctxagent.training.visual.tasks import reply_tokens


class Collector:
    def __init__(self, recipe: Recipe, data: TrainingData, folder: TrainingFolder) -> None:
        self._recipe = recipe
        self._data = data
        self._folder = folder
        self._groups = schedule(recipe, data.counts["tasks"])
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
        if not self._recipe.is_visual:
            batch.begin(BatchInfo(model=f"{self._folder.root.name}, step {step}", harness="ctxagent", settings={}))

    async def _collect(self, trainer: Any, numbers: range, batch: BatchFolder) -> list[Rollout]:
        done: dict[int, Rollout] = {}
        replies: dict[int, Answered] = {}
        recipe, data, tokens = self._recipe, self._data, trainer.vision and trainer.vision.tokens
        async with contextlib.AsyncExitStack() as stack:
            # As a cancellation, Ctrl-C lets each episode remove its sandboxes.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
            current = await stack.enter_async_context(current_weights(trainer, self._recipe, self._folder))
            performer = None if recipe.is_visual else await stack.enter_async_context(self._performer(current))

            async def roll_out(number: int) -> None:
                (kind, place), seed = self._groups[number // recipe.rollouts.group], recipe.train.seed + number
                if kind == "question":
                    done[number] = await answer_letter(data.questions, place, seed, current.engine, recipe, tokens)
                elif performer:
                    done[number] = await self._solve(Attempt(data.tasks[place], number + 1), performer, batch)
                else:
                    task, sampling = data.visual[place], Sampling(reply_tokens(recipe), seed=seed)
                    done[number], replies[number] = await answer_question(
                        task, sampling, current.engine, recipe, trainer.sampling_tokenizer, tokens
                    )
                if trainer.is_world_process_zero():
                    self._folder.tell("status", f"Rollouts: {len(done)} of {len(numbers)}")

            await run_pool(numbers, roll_out, self._recipe.rollouts.workers)
        if replies:
            lines = "".join(replies[number].model_dump_json() + "\n" for number in sorted(replies))
            write_atomically(batch.root / f"replies-{trainer.accelerator.process_index}.jsonl", lines.encode())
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
