"""Rollouts: what one is, which task each is for, and how a batch of them is collected."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple, Self

from accelerate.utils import gather_object

from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import ignore
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.pool import run_pool
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch.cluster import open_cluster
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.run import Performer
from ctxagent.models.local.image_tokens import ImageTokens
from ctxagent.models.tokens import Sampling, TokenModel
from ctxagent.store.evaluation import BatchInfo, Outcome
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Image, Record, Tokens
from ctxagent.store.trajectory_file import Trajectory, read_trajectory
from ctxagent.training.data.load import TrainingData
from ctxagent.training.data.questions import SelectionQuestions
from ctxagent.training.data.visual import VisualTask, reply_tokens, with_images
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.recipe import Recipe, RolloutConfig
from ctxagent.training.rl.reward import Reward, agent_reward, letter_reward, visual_reward
from ctxagent.training.rl.samplers import CurrentPolicy, current_weights

Fault = Literal["crashed", "too_long"]

_CRASHED_GROUPS, _UNUSABLE_GROUPS = 2, 16
_LETTER, _LETTER_TOKENS = " ?[AB]", 2


@dataclass(frozen=True)
class Rollout:
    """One episode as one token sequence, with its reward.

    `loss_mask` marks the ids that the policy sampled. `logprobs` are the sampler's at those ids, and 0 elsewhere.
    A rollout with a `fault` has no reward and no tokens, so it is in neither its group's baseline nor the loss.
    """

    ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reward: float | None = None
    fault: Fault | None = None
    detail: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    images: tuple[Image, ...] = ()

    @classmethod
    def from_turns(cls, turns: list[Tokens], reward: Reward, images: tuple[Image, ...] = ()) -> Self:
        """Join the ids that the sampler read and wrote in each turn. Nothing is tokenised again."""
        ids: list[int] = []
        loss_mask: list[bool] = []
        logprobs: list[float] = []
        for turn in turns:
            if turn.offset != len(ids):
                return cls(fault="too_long", detail="Its history was folded, so it is not one sequence.")
            ids += turn.context + turn.sampled
            loss_mask += [False] * len(turn.context) + [True] * len(turn.sampled)
            logprobs += [0.0] * len(turn.context) + turn.logprobs
        return cls(ids, loss_mask, logprobs, reward.value, scores=reward.scores, images=images)


class ScheduledGroup(NamedTuple):
    """What one group of rollouts is for. `place` is its index among the tasks, or in the stream of questions."""

    kind: Literal["task", "question"]
    place: int


def schedule(recipe: Recipe, tasks: int) -> list[ScheduledGroup]:
    """Plan every group of the run. The seed fixes the plan, so a resumed run meets the same tasks.

    Every method meets the tasks in one order. `da-rl` gives an evenly spread share of the groups to questions.
    """
    share = recipe.selection.rl_share if recipe.train.method == "da-rl" else 0
    order, questions = _task_order(recipe.train.seed, tasks), count()
    return [
        ScheduledGroup("question", next(questions))
        if int((n + 1) * share) > int(n * share)
        else ScheduledGroup("task", next(order))
        for n in range(recipe.train.steps // recipe.rollouts.steps * recipe.rollouts.tasks)
    ]


def _task_order(seed: int, tasks: int) -> Iterator[int]:
    for epoch in count():
        yield from random.Random(f"tasks {seed} {epoch}").sample(range(tasks), tasks)


class VisualReply(Record):
    """A line of a batch's `replies-N.jsonl`, which is there for people to read."""

    version: Literal[1] = 1
    question: str
    image: str
    answer: str
    reply: str
    reward: float


class RolloutCollector:
    """Collects the trainer's batches: the agent's real loop in real sandboxes, or replies to visual questions.

    Rollouts are numbered through the whole run, and each `rollouts.group` in a row are for the same task.
    """

    def __init__(self, recipe: Recipe, data: TrainingData, folder: TrainingFolder) -> None:
        self._recipe = recipe
        self._data = data
        self._folder = folder
        self._schedule = schedule(recipe, data.counts["tasks"])
        self._monitor = FaultMonitor(recipe.rollouts.group)

    def __call__(self, trainer: Any, numbers: range) -> list[Rollout]:
        """Collect this process's share of one batch."""
        batch = BatchFolder(self._folder.rollouts / f"step-{trainer.state.global_step:06}")
        if trainer.is_world_process_zero():
            self._prepare_folder(batch, trainer.state.global_step)
        trainer.accelerator.wait_for_everyone()
        rollouts = asyncio.run(self._collect(trainer, numbers, batch))
        of_tasks = [each for n, each in zip(numbers, rollouts, strict=True) if self._group_of(n).kind == "task"]
        self._monitor.check(gather_object([(each.fault, each.detail) for each in of_tasks]))
        self._folder.set_status("Learning from the rollouts")
        return rollouts

    async def _collect(self, trainer: Any, numbers: range, batch: BatchFolder) -> list[Rollout]:
        rollouts: dict[int, Rollout] = {}
        replies: dict[int, VisualReply] = {}
        recipe, data, tokens = self._recipe, self._data, trainer.image_tokens
        async with contextlib.AsyncExitStack() as stack:
            # As a cancellation, Ctrl-C lets each episode remove its sandboxes.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
            current = await stack.enter_async_context(current_weights(trainer, recipe, self._folder))
            performer = None if recipe.is_visual else await stack.enter_async_context(self._open_performer(current))

            async def roll_out(number: int) -> None:
                (kind, place), seed = self._group_of(number), recipe.train.seed + number
                if kind == "question":
                    rollouts[number] = await answer_letter(data.questions, place, seed, current.model, recipe, tokens)
                elif performer:
                    rollouts[number] = await self._solve(Attempt(data.tasks[place], number + 1), performer, batch)
                else:
                    task, sampling = data.visual[place], Sampling(reply_tokens(recipe), seed=seed)
                    rollouts[number], replies[number] = await answer_question(
                        task, sampling, current.model, recipe, trainer.sampling_tokenizer, tokens
                    )
                if trainer.is_world_process_zero():
                    self._folder.set_status(f"Rollouts: {len(rollouts)} of {len(numbers)}")

            await run_pool(numbers, roll_out, recipe.rollouts.workers)
        if replies:
            lines = "".join(replies[number].model_dump_json() + "\n" for number in sorted(replies))
            write_atomically(batch.root / f"replies-{trainer.accelerator.process_index}.jsonl", lines.encode())
        return [rollouts[number] for number in numbers]

    async def _solve(self, attempt: Attempt, performer: Performer, batch: BatchFolder) -> Rollout:
        """Run the agent on a task and grade its patch, exactly as an evaluation does."""
        folder = batch.attempt(attempt.task.instance_id, attempt.number)
        outcome = await performer.perform(attempt, folder)
        batch.save(outcome)
        trajectory = read_trajectory(folder) if outcome.is_graded else None
        return from_attempt(attempt.task, outcome, trajectory, self._recipe.rollouts)

    def _group_of(self, number: int) -> ScheduledGroup:
        return self._schedule[number // self._recipe.rollouts.group]

    def _open_performer(self, current: CurrentPolicy) -> contextlib.AbstractAsyncContextManager[Performer]:
        settings = self._recipe.rollouts
        job = Job(
            current.config,
            "ctxagent",
            settings.test_timeout,
            grading_network=False,
            out=self._folder.root,
            for_training=True,
        )
        if settings.ray:
            return open_cluster(settings.ray, job, current.config.model.name or "")
        return open_worker(job, ignore, current.policy)

    def _prepare_folder(self, batch: BatchFolder, step: int) -> None:
        """Make the batch's folder, and remove those past `rollouts.keep`.

        An interrupted batch is removed too, since half an episode would not resume exactly.
        """
        existing = sorted(self._folder.rollouts.glob("step-*"), reverse=True)
        kept = [path for path in existing if path < batch.root][: max(0, self._recipe.rollouts.keep - 1)]
        for path in set(existing) - set(kept):
            remove_tree(path)
        batch.root.mkdir(parents=True)
        if not self._recipe.is_visual:
            batch.begin(BatchInfo(model=f"{self._folder.root.name}, step {step}", harness="ctxagent", settings={}))


def from_attempt(task: Task, outcome: Outcome, trajectory: Trajectory | None, config: RolloutConfig) -> Rollout:
    """Turn the agent's graded attempt into a rollout. One that ran into a limit earns what its patch earned by then."""
    if not outcome.is_graded or trajectory is None or trajectory.end is None:
        return Rollout(fault="crashed", detail=outcome.detail)
    turns = [step.turn.tokens for step in trajectory.steps if step.turn.tokens]
    if not turns:
        return Rollout(fault="too_long", detail=trajectory.end.error or "It reached a limit before its first turn.")
    return Rollout.from_turns(turns, agent_reward(task, outcome, trajectory, config))


async def answer_question(
    task: VisualTask, sampling: Sampling, model: TokenModel, recipe: Recipe, tokenizer: Any, tokens: ImageTokens | None
) -> tuple[Rollout, VisualReply]:
    """Sample one reply to a visual question. A reply that reaches its limit is rewarded as it stands."""
    prompt = with_images(task.ids, task.files, tokens)
    completion = await model.complete(prompt, sampling)
    ids, logprobs = completion.ids, completion.logprobs
    reply = str(tokenizer.decode(ids, skip_special_tokens=True))
    cut_short = len(ids) >= sampling.limit and ids[-1] != tokenizer.eos_token_id
    reward = visual_reward(reply, task.answers, recipe.visual.reply, cut_short=cut_short)
    rollout = Rollout.from_turns([prompt.with_sample(ids, logprobs)], reward, prompt.images)
    image, answer = str(task.files[0]), task.answers[0]
    return rollout, VisualReply(question=task.name, image=image, answer=answer, reply=reply, reward=reward.value)


async def answer_letter(
    questions: SelectionQuestions,
    position: int,
    seed: int,
    model: TokenModel,
    recipe: Recipe,
    tokens: ImageTokens | None,
) -> Rollout:
    """Sample the answer to a selection question. It is held to a letter, as an agent's turn is to an action."""
    asked = questions.at(position, recipe.train.seed, both_orders=recipe.selection.both_orders)
    prompt = with_images(asked.ids, asked.files, tokens)
    completion = await model.complete(prompt, Sampling(_LETTER_TOKENS, _LETTER, seed=seed))
    ids, logprobs = completion.ids, completion.logprobs
    reward = letter_reward(ids, questions.letters[asked.correct])
    return Rollout.from_turns([prompt.with_sample(ids, logprobs)], reward, prompt.images)


class FaultMonitor:
    """Stops a run whose batches have nothing to learn from. One broken or long task must not."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._faults: list[Fault | None] = []

    def check(self, batch: list[tuple[Fault | None, str]]) -> None:
        """Take each rollout's fault and detail, and raise once too many in a row were unusable."""
        faults = [fault for fault, _ in batch]
        self._faults = [] if None in faults else self._faults + faults
        if batch and self._faults.count("crashed") >= _CRASHED_GROUPS * self._group:
            raise CtxagentError(f"Every rollout failed. The last one: {batch[-1][1]}")
        if len(self._faults) >= _UNUSABLE_GROUPS * self._group:
            raise CtxagentError("Every rollout is too long. Raise `train.max_tokens`, or lower `agent.max_steps`.")
