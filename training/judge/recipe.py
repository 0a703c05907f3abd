"""Every setting of a judge's training, and their checks. `make docs` writes their reference from here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.store.config import Amount, Config, Section
from ctxagent.training.presets import JUDGE_PRESETS, load_preset
from ctxagent.training.recipe import LaunchConfig, LoraConfig, Recipe, TrainConfig, Weight

JudgeMethod = Literal["sft", "logo", "scalar"]

_DECISIVE: dict[str, Any] = {
    "model": {"name"},
    "train": {
        *("method", "steps", "epochs", "batch", "seed", "max_tokens"),
        *("learning_rate", "schedule", "warmup_steps", "max_grad_norm"),
    },
    "launch": {"processes", "machines", "fsdp", "context_parallel"},
    **dict.fromkeys(("lora", "logo"), True),
}


class JudgeTrainConfig(TrainConfig):
    """The method, the optimiser and the checkpoints of a judge's training."""

    method: JudgeMethod = "sft"  # type: ignore[assignment]
    """The training method (`--method`): `sft` is stage 1, `logo` is stage 2, and `scalar` trains a scoring head."""
    steps: PositiveInt | None = None  # type: ignore[assignment]
    """The number of optimiser steps (`--steps`). If it is set, it overrides `epochs`."""
    epochs: Annotated[float, Field(gt=0, le=1000)] = 1
    """How many times training goes through the examples."""
    batch: PositiveInt = 32
    """The number of examples in one optimiser step."""
    micro_batch: Literal[1] = 1
    """How many examples go through the model in one pass. For a judge it is always 1."""


class JudgeDataConfig(Section):
    """What the judge is trained on."""

    sources: list[str] = Field(default_factory=list)
    """The folders or files of training examples, which are the command's arguments."""
    short: list[str] = Field(default_factory=list)
    """The files or data sets of short preference pairs to mix in (`--short`)."""
    short_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The largest share of all examples that may come from `short`."""
    allow_evaluation: bool = False
    """Whether data from an evaluation set may be trained on (`--allow-evaluation`)."""


class LogoConfig(Section):
    """The loss of the `logo` method."""

    beta: Amount = 2.5
    """The scale of the gap in mean log-probability between the winning judgement and the losing ones."""
    gamma: Weight = 0.5
    """The margin that this scaled gap should exceed."""
    alpha: Weight = 0.05
    """The weight of the term that keeps the winning judgement likely."""


class JudgeLaunchConfig(LaunchConfig):
    """The processes and machines that train a judge together."""

    context_parallel: PositiveInt = 1
    """How many cards share each sequence. More than 1 needs FSDP, and full attention in every layer."""

    @property
    def replicas(self) -> int:
        return self.world_size // self.context_parallel


class JudgeRecipe(Config):
    train: JudgeTrainConfig = JudgeTrainConfig()
    data: JudgeDataConfig = JudgeDataConfig()
    lora: LoraConfig = LoraConfig()
    logo: LogoConfig = LogoConfig()
    launch: JudgeLaunchConfig = JudgeLaunchConfig()

    def shared(self) -> Recipe:
        """Make a policy's recipe for the code that both share. To it, every method here is one without rollouts."""
        train = updated(self.train, method="sft")
        return Recipe(model=self.model, train=train, lora=self.lora, launch=self.launch)

    def decisive_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=_DECISIVE)


def load_judge_recipe(preset: str | None, file: Path | None, overrides: Mapping[str, Any]) -> JudgeRecipe:
    """Load and check a judge's recipe."""
    recipe = load_preset(JudgeRecipe, JUDGE_PRESETS, preset, file, overrides)
    launch = recipe.launch
    if not recipe.model.name:
        raise InputError("Name the model to start from, with --model.")
    if launch.world_size % launch.context_parallel or (launch.context_parallel > 1 and not launch.fsdp):
        raise InputError(
            f"`launch.context_parallel` must divide the number of processes ({launch.world_size}), and needs "
            "`launch.fsdp=true`."
        )
    if launch.fsdp and recipe.lora.rank:
        raise InputError("FSDP is for a full fine-tune. Set `lora.rank=0`, or `launch.fsdp=false`.")
    if recipe.train.batch % launch.replicas:
        raise InputError(f"`train.batch` must be a multiple of {launch.replicas}, the examples that are read at once.")
    launch.check_machines()
    return recipe
