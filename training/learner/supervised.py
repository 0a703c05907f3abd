"""Cross-entropy training: on runs for `sft`, and on the right letter for the first stage of `da-sft`."""

from typing import Any

import datasets
import torch
import trl

from ctxagent.training.examples import IGNORED, Example
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.learner.watching import Watch, common_arguments
from ctxagent.training.questions import Questions
from ctxagent.training.recipe import Recipe


class SupervisedTrainer(trl.SFTTrainer):  # type: ignore[misc]
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Off a GPU, TRL runs the LM head on unlabelled positions too, which is a third of a small model's work."""
        if self.accelerator.device.type != "cpu":
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs["labels"][:, 1:]
        (positions,) = labels.ne(IGNORED).any(0).nonzero(as_tuple=True)
        tokens = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        logits = model(**tokens, logits_to_keep=positions, use_cache=False).logits
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, positions].flatten(), reduction="sum")
        # The count is of all processes' labels in the step, and their gradients are averaged.
        return total * self.accelerator.num_processes / num_items_in_batch


def run_trainer(model: Any, tokenizer: Any, examples: list[Example], recipe: Recipe, folder: TrainingFolder) -> Any:
    arguments = common_arguments(recipe, folder, "sft", recipe.sft.runs) | {"num_train_epochs": recipe.sft.epochs}
    return _trainer(model, tokenizer, examples, arguments, Watch(folder, "sft"))


def letter_trainer(model: Any, tokenizer: Any, questions: Questions, recipe: Recipe, folder: TrainingFolder) -> Any:
    """It sees the very questions, step by step, that `contextrl` would."""
    selection, examples = recipe.selection, []
    for position in range(recipe.train.steps * selection.pairs):
        ids, correct = questions.at(position, recipe.train.seed, both_orders=selection.both_orders)
        letter = tokenizer.encode(correct, add_special_tokens=False)
        examples.append(Example([*ids, *letter], [IGNORED] * len(ids) + letter))
    arguments = common_arguments(recipe, folder, "letters", selection.pairs)
    arguments |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    return _trainer(model, tokenizer, examples, arguments, Watch(folder, "letters"))


def _trainer(model: Any, tokenizer: Any, examples: list[Example], arguments: dict[str, Any], watch: Watch) -> Any:
    columns = {"input_ids": [list(each.ids) for each in examples], "labels": [list(each.labels) for each in examples]}
    config = trl.SFTConfig(**arguments, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    dataset = datasets.Dataset.from_dict(columns)
    return SupervisedTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, callbacks=[watch])
