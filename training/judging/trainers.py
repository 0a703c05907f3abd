"""TRL's trainers, with losses that hold no logits for the context and stay right under context parallelism."""

from typing import Any

import datasets
import torch
import trl
from accelerate.parallelism_config import ParallelismConfig

from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judging.examples import Example
from ctxagent.training.judging.forward import Group, Inputs, collate, mean_logprobs, rewards
from ctxagent.training.judging.recipe import JudgeRecipe, LogoConfig
from ctxagent.training.learner.watching import Watch, common_arguments
from ctxagent.training.losses import logo_loss


class GenerativeTrainer(trl.SFTTrainer):  # type: ignore[misc]
    """An example of one line is SFT, and one of several is LOGO."""

    loss_is_scaled_for_ga = False
    logo = LogoConfig()

    def compute_loss(self, model: Any, inputs: Inputs, *_: Any, **__: Any) -> torch.Tensor:
        means = mean_logprobs(model, inputs, _context_group(self))
        if len(means) == 1:
            return -means[0]
        _log_margin(self, means[0] - means[1:].mean())
        return logo_loss(means[:1], means[None, 1:], **self.logo.model_dump())


class ScalarTrainer(trl.RewardTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def compute_loss(self, model: Any, inputs: Inputs, *_: Any, **__: Any) -> torch.Tensor:
        chosen, rejected = rewards(model, self.model.score, inputs, _context_group(self))
        _log_margin(self, chosen - rejected)
        return -torch.nn.functional.logsigmoid(chosen - rejected)


def make_trainer(
    model: Any, tokenizer: Any, examples: list[Example], recipe: JudgeRecipe, folder: TrainingFolder
) -> Any:
    method, spread = recipe.train.method, recipe.launch.context_parallel
    multiple = 2 * spread if spread > 1 else 1  # Each card takes one piece from either end, to balance the work.
    parts = {
        "train_dataset": datasets.Dataset.from_dict({"index": range(len(examples))}),
        "data_collator": lambda batch: collate(examples[batch[0]["index"]], multiple),
        "processing_class": tokenizer,
        "callbacks": [Watch(folder, method)],
    }
    if method == "scalar":
        return ScalarTrainer(model, trl.RewardConfig(**arguments(recipe, folder)), **parts)
    config = trl.SFTConfig(**arguments(recipe, folder), dataset_kwargs={"skip_prepare_dataset": True})
    trainer = GenerativeTrainer(model, config, **parts)
    trainer.logo = recipe.logo
    return trainer


def arguments(recipe: JudgeRecipe, folder: TrainingFolder) -> dict[str, Any]:
    train, launch = recipe.train, recipe.launch
    settings = common_arguments(recipe.shared(), folder, train.method, train.batch * launch.context_parallel)
    settings |= {"num_train_epochs": train.epochs, "max_steps": train.steps or -1}
    if launch.context_parallel > 1:
        settings["parallelism_config"] = ParallelismConfig(
            cp_size=launch.context_parallel, dp_shard_size=launch.replicas
        )
    return settings | {"max_length": None, "remove_unused_columns": False}


def _context_group(trainer: Any) -> Group:
    parallelism = trainer.accelerator.parallelism_config
    return trainer.accelerator.torch_device_mesh["cp"].get_group() if parallelism and parallelism.cp_enabled else None


def _log_margin(trainer: Any, margin: torch.Tensor) -> None:
    margins = trainer.accelerator.gather(margin.detach()[None])
    trainer._metrics["train"]["margin"].append(float(margins.mean()))
    trainer._metrics["train"]["accuracy"].append(float((margins > 0).float().mean()))
