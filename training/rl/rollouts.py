"""Which task or question each group of rollouts is for. It is fixed by the seed, so a resumed run meets the same."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

from accelerate.utils import gather_object

from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import ignore
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.pool import run_pool
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch.cluster import open_cluster
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.run import Performer
from ctxagent.evals.grounding.score import fix_of, score_against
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
from ctxagent.training.recipe import Recipe
from ctxagent.training.rl.answers import marked
from ctxagent.training.rl.samplers import CurrentPolicy, current_weights


class ScheduledGroup(NamedTuple):
    """`place` is among the tasks, or in the stream of questions."""

    kind: Literal["task", "question"]
    place: int


def schedule(recipe: Recipe, tasks: int) -> list[ScheduledGroup]:
    """Every method meets the tasks in one order. `da-rl` gives an evenly spread share of the groups to questions."""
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


Fault = Literal["crashed", "too_long"]

_CRASHED_GROUPS, _UNUSABLE_GROUPS = 2, 16


@dataclass(frozen=True)
class Rollout:
    """`sampled` marks the ids that the policy drew. `logprobs` are the sampler's there, and 0 elsewhere.

    A rollout with a `fault` has no reward and no tokens: it is in neither the baseline nor the loss.
    """

    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reward: float | None = None
    fault: Fault | None = None
    detail: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    images: tuple[Image, ...] = ()


def joined(turns: list[Tokens], reward: float, scores: dict[str, float], images: tuple[Image, ...] = ()) -> Rollout:
    """The ids are those that the sampler saw and drew. Nothing is tokenised again."""
    ids: list[int] = []
    sampled: list[bool] = []
    logprobs: list[float] = []
    for turn in turns:
        if turn.offset != len(ids):
            return Rollout(fault="too_long", detail="Its history was folded, so it is not one sequence.")
        ids += turn.context + turn.sampled
        sampled += [False] * len(turn.context) + [True] * len(turn.sampled)
        logprobs += [0.0] * len(turn.context) + turn.logprobs
    return Rollout(ids, sampled, logprobs, reward, scores=scores, images=images)


def from_attempt(task: Task, outcome: Outcome, trajectory: Trajectory | None, grounding_weight: float) -> Rollout:
    """The reward is the hardened grade. What the agent itself proved plays no part."""
    if not outcome.is_graded or trajectory is None or trajectory.end is None:
        return Rollout(fault="crashed", detail=outcome.detail)
    turns = [step.turn.tokens for step in trajectory.steps if step.turn.tokens]
    if trajectory.end.stop_reason in ("window", "tokens", "time") or not turns:
        return Rollout(fault="too_long", detail=trajectory.end.error or "It reached a limit on tokens or time.")
    scores = {"resolved": float(outcome.status == "resolved"), "steps": float(trajectory.end.steps)}
    citations = [citation for step in trajectory.steps for reply in step.replies for citation in reply.citations]
    if citations:
        scores["valid_citations"] = sum(citation.verdict == "valid" for citation in citations) / len(citations)
    if fix := fix_of(task):
        scores["grounding"] = score_against(trajectory, fix, task.FAIL_TO_PASS).score
    return joined(turns, scores["resolved"] + grounding_weight * scores.get("grounding", 0), scores)


def has_equal_rewards(group: list[float | None]) -> bool:
    return len(set(group) - {None}) < 2


class FaultMonitor:
    """Stops a run whose batches have nothing to learn from. One broken or long task must not."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._faults: list[Fault | None] = []

    def check(self, batch: list[tuple[Fault | None, str]]) -> None:
        """Each rollout's fault and detail."""
        faults = [fault for fault, _ in batch]
        self._faults = [] if None in faults else self._faults + faults
        if batch and self._faults.count("crashed") >= _CRASHED_GROUPS * self._group:
            raise CtxagentError(f"Every rollout failed. The last one: {batch[-1][1]}")
        if len(self._faults) >= _UNUSABLE_GROUPS * self._group:
            raise CtxagentError("Every rollout is too long. Raise `train.max_tokens`, or lower `agent.max_steps`.")


_LETTER = " ?[AB]"
_LETTER_TOKENS = 2


class VisualReply(Record):
    """A line of a batch's `replies-N.jsonl`, which is there for people to read."""

    version: Literal[1] = 1
    question: str
    image: str
    answer: str
    reply: str
    reward: float


async def answer_question(
    task: VisualTask, sampling: Sampling, engine: TokenModel, recipe: Recipe, tokenizer: Any, tokens: ImageTokens | None
) -> tuple[Rollout, VisualReply]:
    """A reply that reaches its limit is marked as it stands."""
    prompt = with_images(task.ids, task.files, tokens)
    completion = await engine.complete(prompt, sampling)
    ids, logprobs = completion.ids, completion.logprobs
    reply = str(tokenizer.decode(ids, skip_special_tokens=True))
    cut_short = len(ids) >= sampling.limit and ids[-1] != tokenizer.eos_token_id
    marks = marked(reply, task.answers, recipe.visual.reply, cut_short=cut_short)
    rollout = joined([prompt.with_sample(ids, logprobs)], marks.reward, marks._asdict(), prompt.images)
    image, answer = str(task.files[0]), task.answers[0]
    return rollout, VisualReply(question=task.name, image=image, answer=answer, reply=reply, reward=marks.reward)


async def answer_letter(
    questions: SelectionQuestions,
    position: int,
    seed: int,
    engine: TokenModel,
    recipe: Recipe,
    tokens: ImageTokens | None,
) -> Rollout:
    """The answer is held to a letter, as an agent's turn is held to an action."""
    asked = questions.at(position, recipe.train.seed, both_orders=recipe.selection.both_orders)
    prompt = with_images(asked.ids, asked.files, tokens)
    completion = await engine.complete(prompt, Sampling(_LETTER_TOKENS, _LETTER, seed=seed))
    ids, logprobs = completion.ids, completion.logprobs
    reward = float(any(token in questions.letters[asked.correct] for token in ids))
    return joined([prompt.with_sample(ids, logprobs)], reward, {"right_letter": reward}, prompt.images)


class RolloutCollector:
    def __init__(self, recipe: Recipe, data: TrainingData, folder: TrainingFolder) -> None:
        self._recipe = recipe
        self._data = data
        self._folder = folder
        self._groups = schedule(recipe, data.counts["tasks"])
        self._drought = FaultMonitor(recipe.rollouts.group)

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
        replies: dict[int, VisualReply] = {}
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

    def _performer(self, current: CurrentPolicy) -> contextlib.AbstractAsyncContextManager[Performer]:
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
