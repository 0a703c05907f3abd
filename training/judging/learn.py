"""Training a judge, inside one training process."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from ctxagent.agent.policies.precision import frozen_dtype
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.judging.examples import Example
from ctxagent.training.judging.recipe import JudgeRecipe
from ctxagent.training.judging.trainers import make_trainer
from ctxagent.training.learner.model import adapted_modules, load_trainable, save_model
from ctxagent.training.start import StartingModel


def learn(recipe: JudgeRecipe, start: StartingModel, examples: list[Example], folder: TrainingFolder) -> None:
    is_scalar = recipe.train.method == "scalar"
    model = load_scalar(start, recipe) if is_scalar else load_trainable(start, recipe.shared())
    trainer = make_trainer(model, start.tokenizer, examples, recipe, folder)
    checkpoint = folder.last_checkpoint(recipe.train.method)
    folder.tell("status", "Training")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if is_scalar and recipe.lora.rank:
        _save_merged(trainer, folder.root)
    else:
        save_model(trainer, folder.root)


def load_scalar(start: StartingModel, recipe: JudgeRecipe) -> Any:
    """A language model gets a new head, and a scalar one keeps its own."""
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
    """As a whole model, it is served and loaded like any other reward model."""
    if trainer.is_world_process_zero():
        merged = trainer.model.merge_and_unload()
        merged.to(merged.dtype).save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)
        (folder / COMPLETE_NAME).touch()
    trainer.accelerator.wait_for_everyone()
