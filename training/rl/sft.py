"""Cross-entropy training: on runs or answers for `sft`, and on the right letter for the first stage of `da-sft`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from ctxagent.models.local.vision import Vision
from ctxagent.training.data.load import TrainingData
from ctxagent.training.data.questions import compact
from ctxagent.training.data.sft_examples import IGNORED, SftExample
from ctxagent.training.data.visual import with_images
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.recipe import Recipe
from ctxagent.training.rl.passes import Passes, rows_of, score
from ctxagent.training.steps import StepCallback, common_arguments


class SupervisedTrainer(trl.SFTTrainer):  # type: ignore[misc]
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        vision: Vision | None,
        examples: list[SftExample],
        arguments: dict[str, Any],
        callback: StepCallback,
    ) -> None:
        self._vision = vision
        self._examples = examples
        longest = max(len(example.ids) for example in examples)
        self._passes = Passes.of(model, arguments["per_device_train_batch_size"], longest, has_images=bool(vision))
        config = trl.SFTConfig(
            **arguments, max_length=None, remove_unused_columns=False, dataset_kwargs={"skip_prepare_dataset": True}
        )
        super().__init__(
            model,
            config,
            data_collator=self._collate,
            train_dataset=datasets.Dataset.from_dict({"index": range(len(examples))}),
            processing_class=vision.tokens.processor if vision else tokenizer,
            callbacks=[callback],
        )
        # The loss is computed here, as a mean over a step's tokens, whatever the model's own loss would take.
        self.model_accepts_loss_kwargs = True

    def _collate(self, rows: list[dict[str, int]]) -> dict[str, Any]:
        examples = [self._examples[row["index"]] for row in rows]
        tokens = self._vision.tokens if self._vision else None
        prompts = [with_images(example.ids, example.files, tokens) for example in examples]
        labels = [
            [IGNORED] * (len(prompt.ids) - len(example.ids)) + list(example.labels)
            for prompt, example in zip(prompts, examples, strict=True)
        ]

        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

        return {
            "input_ids": padded([prompt.ids for prompt in prompts], self._tokenizer.eos_token_id),
            "attention_mask": padded([[1] * len(row) for row in labels], 0),
            "labels": padded(labels, IGNORED),
            "example_images": [prompt.images for prompt in prompts],
        }

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Compute the cross-entropy, with the LM head on labelled positions alone, and a shared prompt read once."""
        images, ids = inputs.pop("example_images"), inputs["input_ids"]
        # The count is of all processes' labels in the step, and their gradients are averaged.
        share = self.accelerator.num_processes / num_items_in_batch
        if self._passes.tree_tokens and len(ids) > 1:
            layout = self._passes.lay_out(rows_of(ids, inputs["labels"][:, 1:].ne(IGNORED)), ids.device)
            return -score(model, self.accelerator, layout, ids[:, 1:].shape).logprobs.sum() * share
        image_inputs = self._vision.arguments(ids, images) if self._vision else {}
        if self.accelerator.device.type != "cpu":  # On a CPU, TRL would run the head on all positions.
            return super().compute_loss(model, inputs | image_inputs, return_outputs, num_items_in_batch)
        labels = inputs["labels"][:, 1:]
        (positions,) = labels.ne(IGNORED).any(0).nonzero(as_tuple=True)
        tokens = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        logits = model(**tokens, **image_inputs, logits_to_keep=positions, use_cache=False).logits
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, positions].flatten(), reduction="sum")
        return total * share


def sft_trainer(
    model: Any, tokenizer: Any, vision: Vision | None, data: TrainingData, recipe: Recipe, folder: TrainingFolder
) -> SupervisedTrainer:
    """Build the trainer of `sft`, which imitates runs, or the reference answers to visual questions."""
    examples = list(data.examples)
    for task in data.visual:
        answer = tokenizer.encode(task.answers[0], add_special_tokens=False, split_special_tokens=True)
        examples.append(_example(task.ids, [*answer, tokenizer.eos_token_id], task.files))
    arguments = common_arguments(recipe, folder, "sft", recipe.sft.runs) | {"num_train_epochs": recipe.sft.epochs}
    return SupervisedTrainer(model, tokenizer, vision, examples, arguments, StepCallback(folder, "sft"))


def letter_trainer(
    model: Any, tokenizer: Any, vision: Vision | None, data: TrainingData, recipe: Recipe, folder: TrainingFolder
) -> SupervisedTrainer:
    """Build the first trainer of `da-sft`. It meets the same questions, step by step, that `contextrl` would."""
    selection, examples = recipe.selection, []
    for position in range(recipe.train.steps * selection.pairs):
        asked = data.questions.at(position, recipe.train.seed, both_orders=selection.both_orders)
        examples.append(_example(asked.ids, tokenizer.encode(asked.correct, add_special_tokens=False), asked.files))
    arguments = common_arguments(recipe, folder, "letters", selection.pairs)
    arguments |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    return SupervisedTrainer(model, tokenizer, vision, examples, arguments, StepCallback(folder, "letters"))


def _example(prompt: Sequence[int], answer: list[int], files: tuple[Path, ...]) -> SftExample:
    return SftExample(compact([*prompt, *answer]), compact([IGNORED] * len(prompt) + answer), files)
