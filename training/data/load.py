"""Reading and checking all that a run trains on, before any long work."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.question import LETTERS, Question, ask, letter_tokens
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.evals.tasks.splits import is_evaluation_task
from ctxagent.models.prompts import LocalTokenizer, PromptBuilder
from ctxagent.store.images import file_digest
from ctxagent.store.pair import ImagePair, Pair
from ctxagent.store.task import Task
from ctxagent.training.data.questions import Asked, AskedOfImages, SelectionQuestions, compact
from ctxagent.training.data.sft_examples import SftExample, to_example, worthy_runs
from ctxagent.training.data.visual import Outlines, VisualTask, read_visual_tasks
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.shortening import landmarks, shorten
from ctxagent.training.pairs.runs.transcript import TranscriptPart
from ctxagent.training.recipe import Recipe

if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens

_SHORTEST_CONTEXT_TOKENS = 64
_SLACK_TOKENS = 4  # Text may take more tokens where it is joined.
_FORCE = "A model that trains on it cannot be scored on it. Leave it out, or pass --allow-evaluation."


class NothingToTrainOn(InputError):
    """The data was read, and none of one kind can be used."""


@dataclass(frozen=True)
class TrainingData:
    """All that a run trains on. `left_out` counts, by reason, what was read and will not be used."""

    tasks: list[Task]
    visual: list[VisualTask]
    questions: SelectionQuestions
    examples: list[SftExample]
    left_out: Counter[str]

    @property
    def counts(self) -> dict[str, int]:
        tasks = len(self.tasks) + len(self.visual)
        return {"tasks": tasks, "pairs": len(self.questions.pairs), "runs": len(self.examples)}

    @property
    def image_files(self) -> list[Path]:
        shown = [*(task.files for task in self.visual), *(orders[0].files for orders in self.questions.pairs)]
        return list(dict.fromkeys(file for files in shown for file in files))

    def digest(self) -> str:
        """Identify the data, so that a run resumes only on the same. Stored runs depend on these exact bytes."""
        digest = hashlib.sha256()
        for task in self.tasks:
            digest.update(ascii((task.instance_id, task.problem_statement, task.patch, task.FAIL_TO_PASS)).encode())
        # An image counts by its content, so that the data can move.
        contents = {file: file_digest(file) for file in self.image_files}
        for question in self.visual:
            digest.update(ascii((question.ids, question.answers, *map(contents.get, question.files))).encode())
        for orders in self.questions.pairs:
            named = [(asked.ids, asked.correct, *map(contents.get, asked.files)) for asked in orders if asked.files]
            digest.update(ascii(named or orders).encode())
        for example in self.examples:
            digest.update(f"Example(ids={example.ids!a}, labels={example.labels!a})".encode())
        return digest.hexdigest()[:16]


async def load_data(recipe: Recipe, tokenizer: Any, images: "ImageTokens | None" = None) -> TrainingData:
    """Read what the recipe's method needs. Held-out data is left out, and evaluation data is refused."""
    left_out: Counter[str] = Counter()
    known = {} if recipe.is_visual else _read_tasks(recipe, left_out)
    tasks, visual, examples, questions = [], [], [], SelectionQuestions([], {})
    if recipe.is_visual:
        visual = await read_visual_tasks(recipe, tokenizer, images, left_out)
        _check_evaluation([task.name for task in visual if task.evaluation], "question", recipe)
        _require(visual, "question", "Pass --tasks a file of visual questions or of image pairs.", left_out)
    elif recipe.uses_tasks:
        tasks = [task for task in known.values() if not _is_held_out(task)]
        left_out["tasks of a held-out split"] += len(known) - len(tasks)
        _check_evaluation([task.instance_id for task in tasks if _is_evaluation(task)], "task", recipe)
        _require(tasks, "task", "Pass --tasks a file from `ctxagent tasks make`, or a data set.", left_out)
    else:
        examples = await _read_examples(recipe, tokenizer, known, left_out)
        _require(examples, "run", "Pass --runs the --out folder of an `eval swebench` that resolved some.", left_out)
    if recipe.uses_pairs:
        held_out = {name for name, task in known.items() if _is_held_out(task)}
        questions = await _read_questions(recipe, tokenizer, images, held_out, left_out)
        maker = "render" if recipe.is_visual else "mine"
        cure = f"Pass --pairs a file from `ctxagent pairs {maker}`, or train with `--method grpo`."
        _require(questions.pairs, "pair", cure, left_out)
    return TrainingData(tasks, visual, questions, examples, left_out)


def _read_tasks(recipe: Recipe, left_out: Counter[str]) -> dict[str, Task]:
    tasks: dict[str, Task] = {}
    for source in recipe.data.tasks:
        task_set = TaskSet(source)
        ids, problems = task_set.check()
        if problems and not ids:
            raise InputError(f"{source} holds no usable task. {problems[0].detail}")
        if problems:
            left_out[f"task rows that cannot be used (first: {problems[0].detail})"] += len(problems)
        tasks |= {task.instance_id: task for task in task_set}
    return tasks


async def _read_examples(
    recipe: Recipe, tokenizer: Any, tasks: dict[str, Task], left_out: Counter[str]
) -> list[SftExample]:
    """Read the runs to imitate. Where a run's task is known, it must be in the train split, and be well grounded."""
    prompts = await PromptBuilder.create(LocalTokenizer(tokenizer, recipe.model.extra.get("chat_template_kwargs", {})))
    examples = []
    for folder in recipe.data.runs:
        for chosen, trajectory in worthy_runs(Path(folder).expanduser(), left_out):
            task = tasks.get(chosen.task)
            if is_evaluation_task(chosen.task, chosen.repo):
                _check_evaluation([chosen.task], "run", recipe)
            if task and _is_held_out(task):
                left_out["runs of a held-out split"] += 1
            elif task and (fix := fix_of(task)) and not score_against(trajectory, fix, task.FAIL_TO_PASS).is_grounded:
                left_out["runs whose citations do not support the fix"] += 1
            else:
                form, reply_limit = recipe.model.actions, recipe.model.max_reply_tokens
                window = recipe.train.max_tokens
                ids, labels, _ = await to_example(trajectory, prompts, recipe.agent, window, form, reply_limit)
                if len(ids) > recipe.train.max_tokens:
                    left_out["runs over `train.max_tokens`"] += 1
                else:
                    examples.append(SftExample(compact([*ids]), compact([*labels])))
    return examples


async def _read_questions(
    recipe: Recipe, tokenizer: Any, images: "ImageTokens | None", held_out: set[str], left_out: Counter[str]
) -> SelectionQuestions:
    plain = LocalTokenizer(tokenizer, {"enable_thinking": False})
    letters, prompts = await letter_tokens(plain), await PromptBuilder.create(plain)
    prefill, limit = await prompts.plain(recipe.selection.prefill), recipe.train.max_tokens - 2

    outlines = await Outlines.create(tokenizer, {"enable_thinking": False}, images)

    async def asked_as(question: Question) -> Asked | AskedOfImages:
        ids, files = compact(await outlines.of(question.message) + prefill), tuple(question.images)
        return AskedOfImages(ids, question.correct, files) if files else Asked(ids, question.correct)

    async def encoded(item: Pair | Question) -> tuple[Asked | AskedOfImages, ...]:
        orders = [item] if isinstance(item, Question) else [ask(item, letter) for letter in LETTERS]
        return tuple([await asked_as(question) for question in orders])

    pairs = []
    for item in (item for source in recipe.data.pairs for item in read_pairs(source)):
        if isinstance(item, Pair) and (
            item.split != "train" or held_out & {item.supporting_from.task, item.near_miss_from.task}
        ):
            left_out["pairs of a held-out split"] += 1
            continue
        if isinstance(item, Pair) and item.evaluation:
            _check_evaluation([item.id], "pair", recipe)
        orders = await encoded(item)
        excess = max(len(asked.ids) for asked in orders) - limit
        if excess > 0 and isinstance(item, Pair) and not isinstance(item, ImagePair):
            orders = await encoded(_shortened(item, excess, tokenizer) or item)
        if not all(outlines.fits(asked.ids, asked.files, limit) for asked in orders):
            left_out["pairs over `train.max_tokens`"] += 1
        else:
            pairs.append(orders)
    return SelectionQuestions(pairs, letters)


def _shortened(pair: Pair, excess: int, tokenizer: Any) -> Pair | None:
    """Shorten both contexts by one budget and one rule. Return None if too little of them would be left."""

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    budget = (count(pair.supporting) + count(pair.near_miss) - excess) // 2 - _SLACK_TOKENS
    if budget < _SHORTEST_CONTEXT_TOKENS:
        return None
    marks = landmarks([Fix.of(pair.answer)])
    sides = {name: [TranscriptPart("output", getattr(pair, name).split("\n"))] for name in ("supporting", "near_miss")}
    shorter = updated(pair, **{name: shorten(side, budget, marks, count) for name, side in sides.items()})
    return shorter if shorter.supporting != shorter.near_miss else None


def _is_held_out(task: Task) -> bool:
    return task.origin is not None and task.origin.split != "train"


def _is_evaluation(task: Task) -> bool:
    return is_evaluation_task(task.instance_id, task.repo)


def _check_evaluation(names: list[str], kind: str, recipe: Recipe) -> None:
    if names and not recipe.data.allow_evaluation:
        raise InputError(f"The {kind} {names[0]} comes from an evaluation set. {_FORCE}")


def _require(items: list[Any], kind: str, cure: str, left_out: Counter[str]) -> None:
    if not items:
        reasons = [f"{count} {reason}" for reason, count in left_out.items() if count and reason.startswith(kind)]
        why = f"; left out: {', '.join(reasons)}" if reasons else ""
        raise NothingToTrainOn(f"There are no {kind}s to train on{why}. {cure}")
