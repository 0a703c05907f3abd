"""Training a judge in one process, with losses that hold no logits for the context.

Under context parallelism each process gets some of a sequence's positions, out of order. So `shift_labels`, which is
spread with them, says which ones count: the token to predict there, or for a scalar model the place of its score.
"""

from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from accelerate.parallelism_config import ParallelismConfig
from torch import distributed

from ctxagent.models.local.loading import frozen_dtype
from ctxagent.training.data.sft_examples import IGNORED
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.judge.examples import EncodedExample
from ctxagent.training.judge.recipe import JudgeRecipe, LogoConfig
from ctxagent.training.losses import logo_loss
from ctxagent.training.model import adapted_modules, load_trainable, save_model
from ctxagent.training.starting_model import StartingModel
from ctxagent.training.steps import StepCallback, common_arguments, train_stage

Inputs = dict[str, torch.Tensor]
ContextGroup = distributed.ProcessGroup | None


def learn(recipe: JudgeRecipe, start: StartingModel, examples: list[EncodedExample], folder: TrainingFolder) -> None:
    """Train in this process, going on from the last checkpoint if there is one, and save the judge."""
    is_scalar = recipe.train.method == "scalar"
    model = load_scalar(start, recipe) if is_scalar else load_trainable(start, recipe.shared())
    trainer = make_trainer(model, start.tokenizer, examples, recipe, folder)
    train_stage(trainer, recipe.train.method, folder)
    if is_scalar and recipe.lora.rank:
        _save_merged(trainer, folder.root)
    else:
        save_model(trainer, folder.root)


class GenerativeTrainer(trl.SFTTrainer):  # type: ignore[misc]
    """Trains a judge that writes its verdict. An example of one sequence is SFT, and one of several is LOGO."""

    loss_is_scaled_for_ga = False

    def __init__(self, model: Any, config: Any, logo: LogoConfig, **parts: Any) -> None:
        self._logo = logo
        super().__init__(model, config, **parts)

    def compute_loss(self, model: Any, inputs: Inputs, *_: Any, **__: Any) -> torch.Tensor:
        means = mean_logprobs(model, inputs, _context_group(self))
        if len(means) == 1:
            return -means[0]
        _log_margin(self, means[0] - means[1:].mean())
        return logo_loss(means[:1], means[None, 1:], **self._logo.model_dump())


class ScalarTrainer(trl.RewardTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def compute_loss(self, model: Any, inputs: Inputs, *_: Any, **__: Any) -> torch.Tensor:
        chosen, rejected = rewards(model, self.model.score, inputs, _context_group(self))
        _log_margin(self, chosen - rejected)
        return -torch.nn.functional.logsigmoid(chosen - rejected)


def make_trainer(
    model: Any, tokenizer: Any, examples: list[EncodedExample], recipe: JudgeRecipe, folder: TrainingFolder
) -> Any:
    method, spread = recipe.train.method, recipe.launch.context_parallel
    multiple = 2 * spread if spread > 1 else 1  # Each card takes one piece from either end, to balance the work.
    parts = {
        "train_dataset": datasets.Dataset.from_dict({"index": range(len(examples))}),
        "data_collator": lambda batch: collate(examples[batch[0]["index"]], multiple),
        "processing_class": tokenizer,
        "callbacks": [StepCallback(folder, method)],
    }
    if method == "scalar":
        return ScalarTrainer(model, trl.RewardConfig(**arguments(recipe, folder)), **parts)
    config = trl.SFTConfig(**arguments(recipe, folder), dataset_kwargs={"skip_prepare_dataset": True})
    return GenerativeTrainer(model, config, recipe.logo, **parts)


def arguments(recipe: JudgeRecipe, folder: TrainingFolder) -> dict[str, Any]:
    train, launch = recipe.train, recipe.launch
    settings = common_arguments(recipe.shared(), folder, train.method, train.batch * launch.context_parallel)
    settings |= {"num_train_epochs": train.epochs, "max_steps": train.steps or -1}
    if launch.context_parallel > 1:
        settings["parallelism_config"] = ParallelismConfig(
            cp_size=launch.context_parallel, dp_shard_size=launch.replicas
        )
    return settings | {"max_length": None, "remove_unused_columns": False}


def _context_group(trainer: Any) -> ContextGroup:
    parallelism = trainer.accelerator.parallelism_config
    return trainer.accelerator.torch_device_mesh["cp"].get_group() if parallelism and parallelism.cp_enabled else None


def _log_margin(trainer: Any, margin: torch.Tensor) -> None:
    margins = trainer.accelerator.gather(margin.detach()[None])
    trainer._metrics["train"]["margin"].append(float(margins.mean()))
    trainer._metrics["train"]["accuracy"].append(float((margins > 0).float().mean()))


def load_scalar(start: StartingModel, recipe: JudgeRecipe) -> Any:
    """Load a model with a scalar head. A language model gets a new head, and a scalar one keeps its own."""
    transformers.set_seed(recipe.train.seed)
    rank = recipe.lora.rank
    dtype = frozen_dtype() if rank else torch.float32
    model = transformers.AutoModelForSequenceClassification.from_pretrained(start.base, num_labels=1, dtype=dtype)
    if not rank:
        return model
    targets = list(adapted_modules(model, recipe.lora))
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="SEQ_CLS")
    )
    model.score.float()  # In bf16, small steps would be rounded away.
    return model


def _save_merged(trainer: Any, folder: Path) -> None:
    """Save the adapter merged into its model, which is then served and loaded like any other reward model."""
    if trainer.is_world_process_zero():
        merged = trainer.model.merge_and_unload()
        merged.to(merged.dtype).save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)
        (folder / COMPLETE_NAME).touch()
    trainer.accelerator.wait_for_everyone()


def collate(example: EncodedExample, multiple: int = 1) -> Inputs:
    """Stack an example's sequences. They are padded on the right, where causal attention needs no mask."""
    width = -(-max(len(prompt) + len(target) for prompt, target in example) // multiple) * multiple
    ids = torch.zeros(len(example), width, dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for row, (prompt, target) in enumerate(example):
        ids[row, : len(prompt) + len(target)] = torch.tensor([*prompt, *target])
        labels[row, len(prompt) - 1 :][: len(target) or 1] = torch.tensor(list(target) or [0])
    positions = torch.arange(width).repeat(len(example), 1)
    # Without the mask of ones, transformers would take a gap in the positions for packing, and build a square mask.
    return {"input_ids": ids, "shift_labels": labels, "position_ids": positions, "attention_mask": torch.ones_like(ids)}


def mean_logprobs(model: Any, inputs: Inputs, group: ContextGroup = None) -> torch.Tensor:
    """Compute the mean log-probability of each target, [sequences]. The LM head never runs on the context."""
    wanted = inputs["shift_labels"].ne(IGNORED).any(0)
    # A process that holds none of the target must still take its part in the backward pass.
    positions = wanted.nonzero()[:, 0] if wanted.any() else wanted.new_zeros(1, dtype=torch.long)
    labels = inputs["shift_labels"][:, positions]
    logits = _run(model, inputs, logits_to_keep=positions).float()
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return -_summed(losses.view_as(labels).sum(1), group) / _summed(labels.ne(IGNORED).sum(1).float(), group)


def rewards(model: Any, head: torch.nn.Module, inputs: Inputs, group: ContextGroup = None) -> torch.Tensor:
    """The head's output at each line's last token, [lines].

    The model pools by itself, at a position that means nothing here. So the wanted value is put at every position,
    and still leaves through the model's own output, which is where FSDP and DDP expect the gradient.
    """
    is_last = inputs["shift_labels"].ne(IGNORED)[..., None]

    def everywhere(_module: Any, _arguments: Any, values: torch.Tensor) -> torch.Tensor:
        return (values * is_last).sum(1, keepdim=True).expand_as(values)

    with head.register_forward_hook(everywhere):
        return _summed(_run(model, inputs)[:, 0].float(), group)


def _run(model: Any, inputs: Inputs, **options: Any) -> torch.Tensor:
    tokens = {name: inputs[name] for name in ("input_ids", "position_ids", "attention_mask")}
    logits: torch.Tensor = model(**tokens, **options, use_cache=False).logits
    return logits


def _summed(own: torch.Tensor, group: ContextGroup) -> torch.Tensor:
    """Sum over the group. FSDP averages gradients over it too, so each process's part counts `size` times."""
    if group is None:
        return own
    total = own.detach().clone()
    distributed.all_reduce(total, group=group)
    return total + group.size() * (own - own.detach())
