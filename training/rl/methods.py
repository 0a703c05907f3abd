"""The policy's training methods. They differ only in the trainer that is built here."""

import gc
from pathlib import Path
from typing import Any

from ctxagent.common.records import updated
from ctxagent.store.training import Stage
from ctxagent.training.data.load import TrainingData
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.model import load_trainable, save_model, vision_of
from ctxagent.training.recipe import Recipe
from ctxagent.training.rl.rollouts import RolloutCollector
from ctxagent.training.rl.sft import letter_trainer, sft_trainer
from ctxagent.training.rl.trainer import ContextRLTrainer, SelectionTerm
from ctxagent.training.starting_model import StartingModel, starting_model
from ctxagent.training.steps import train_stage


def learn(recipe: Recipe, start: StartingModel, data: TrainingData, folder: TrainingFolder) -> None:
    """Train in this process, going on from the last checkpoint if there is one, and save the model."""
    method, tokenizer = recipe.train.method, start.tokenizer
    if method == "da-sft":
        start = _after_letters(recipe, start, data, folder)
    model = load_trainable(start, recipe)
    vision = vision_of(model, start, recipe)
    if method == "sft":
        _fit(sft_trainer(model, tokenizer, vision, data, recipe, folder), "sft", folder, folder.root)
        return
    term = SelectionTerm(data.questions, recipe.selection, recipe.train.seed, vision) if method == "contextrl" else None
    collector = RolloutCollector(recipe, data, folder)  # For `da-rl`, its schedule holds questions too.
    _fit(ContextRLTrainer(model, tokenizer, recipe, folder, collector, term, vision), "rl", folder, folder.root)


def _after_letters(recipe: Recipe, start: StartingModel, data: TrainingData, folder: TrainingFolder) -> StartingModel:
    """Run the first stage of `da-sft`, unless it has finished, and return the model that it made."""
    if not (folder.letters_model / COMPLETE_NAME).exists():
        learner = load_trainable(start, recipe)
        trainer = letter_trainer(learner, start.tokenizer, vision_of(learner, start, recipe), data, recipe, folder)
        _fit(trainer, "letters", folder, folder.letters_model)
        trainer.accelerator.free_memory()
        del trainer, learner
        gc.collect()
    model = updated(recipe.model, name=str(folder.letters_model))
    return starting_model(updated(recipe, model=model))


def _fit(trainer: Any, stage: Stage, folder: TrainingFolder, destination: Path) -> None:
    train_stage(trainer, stage, folder)
    save_model(trainer, destination)
