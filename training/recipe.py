"""Every setting of the policy's training, and their checks. `make docs` writes their reference from here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.trained import with_trained_settings
from ctxagent.store.config import Amount, Config, ModelConfig, Section
from ctxagent.training.presets import POLICY_PRESETS, load_preset

Method = Literal["contextrl", "grpo", "da-sft", "da-rl", "sft"]
ReplyForm = Literal["reasoned", "short"]
Weight = Annotated[float, Field(ge=0, lt=1e9)]
Share = Annotated[float, Field(gt=0, lt=1)]

# These can change between a run and its resumption without changing what is learnt.
_INCIDENTAL: dict[str, Any] = {
    "train": {"save_steps", "keep_checkpoints", "report_to", "recompute", "micro_batch", "check_memory"},
    "rollouts": {"workers", "ray", "gpu_share", "keep"},
    "selection": {"micro_batch"},
    "launch": {"machine_rank", "address"},
    "model": {"api_key", "base_url", "retries", "request_timeout"},
    **dict.fromkeys(("data", "judge", "sandbox", "serve", "share", "version"), True),
}


class TrainConfig(Section):
    """The method, the optimiser and the checkpoints."""

    method: Method = "contextrl"
    """The training method (`--method`). `contextrl` is GRPO with the selection loss, and the others are baselines."""
    steps: Annotated[int, Field(ge=1, le=100_000)] = 100
    """The number of optimiser steps (`--steps`). The `sft` method counts `sft.epochs` instead."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The random seed (`--seed`)."""
    learning_rate: Amount = 1e-5
    """The learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate changes after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises from zero."""
    max_grad_norm: Amount = 1
    """The gradient of all loss terms together is clipped to this norm."""
    max_tokens: Annotated[int, Field(ge=1024)] = 32_768
    """The most tokens in one training sequence, such as a rollout, a run or a question."""
    micro_batch: PositiveInt = 1
    """How many sequences go through the model in one pass. Rollouts that begin alike may share a pass beyond that."""
    recompute: bool = True
    """Whether to use gradient checkpointing, which saves memory by computing activations twice."""
    check_memory: bool = True
    """Whether a run is refused if the estimate of its memory is more than there is."""
    save_steps: PositiveInt = 10
    """A checkpoint is saved after this many steps, rounded up to whole batches."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2
    """How many of the latest checkpoints are kept."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """Where else the metrics are sent. TensorBoard's files go under `checkpoints/`."""


class DataConfig(Section):
    """What the policy is trained on."""

    tasks: list[str] = []
    """The files or data sets of tasks, or of visual questions, on which rollouts are sampled (`--tasks`)."""
    pairs: list[str] = []
    """The files or data sets of contrastive pairs for the selection loss (`--pairs`)."""
    runs: list[str] = []
    """The folders of graded batches that the `sft` method imitates (`--runs`)."""
    practice: PositiveInt | None = None
    """How many practice functions to use when no data is given, or for visual questions how many chart pairs to
    draw."""
    allow_evaluation: bool = False
    """Whether data from an evaluation set may be trained on (`--allow-evaluation`)."""


class LoraConfig(Section):
    """Which weights are trained."""

    rank: Annotated[int, Field(ge=0, le=512)] = 32
    """The rank of the LoRA adapter, whose alpha is twice the rank. 0 fine-tunes all weights instead."""
    layers: PositiveInt | None = None
    """How many of the top layers have their linear maps adapted. By default all do."""


class RolloutConfig(Section):
    """How rollouts are sampled and rewarded."""

    kind: Literal["agent", "visual"] = "agent"
    """Whether a rollout is the agent's run on a task, or the answer to a question about an image."""
    sampler: Literal["local", "colocate", "server"] = "local"
    """What samples the rollouts: the model being trained (`local`), a vLLM in each training process (`colocate`), or a
    vLLM that you run (`server`, which `--base-url` sets)."""
    tasks: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of tasks in one batch of rollouts."""
    group: Annotated[int, Field(ge=2, le=1024)] = 8
    """The number of rollouts at each task. Their rewards are compared with each other."""
    steps: PositiveInt = 1
    """The number of optimiser steps over which one batch of rollouts is spread."""
    workers: Annotated[int, Field(ge=1, le=4096)] = 64
    """How many rollouts run at once in each process."""
    ray: str | None = None
    """The address of a Ray cluster that runs the sandboxes (`--ray`)."""
    test_timeout: Amount = 600
    """The time limit for one run of a task's tests, in seconds."""
    grounding_weight: Weight = 0
    """The weight with which a rollout's grounding score is added to its reward."""
    reward: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] | None = None
    """Your own reward function, as `MODULE:FUNCTION`. It is given each rollout with the built-in reward."""
    gpu_share: Share = 0.45
    """The share of a card's memory that a colocated vLLM takes."""
    keep: NonNegativeInt = 20
    """How many of the latest batches of rollouts are kept on disk."""


class VisualConfig(Section):
    """How questions about images are answered, when `rollouts.kind` is `visual`."""

    reply: ReplyForm = "reasoned"
    """Whether the model is asked to think and then box its answer (`reasoned`), or to answer in one line (`short`)."""
    prefill: str = ""
    """Text that begins each reply."""


class LossConfig(Section):
    """The GRPO loss, which is a mean over tokens."""

    clip_low: Share = 0.2
    """The probability ratio is clipped from below at 1 minus this."""
    clip_high: Amount = 0.28
    """The probability ratio is clipped from above at 1 plus this."""
    dual_clip: Annotated[float, Field(ge=2, lt=1e9)] = 10
    """The cap on the probability ratio of a token whose advantage is negative."""
    kl: Weight = 0
    """The weight of the KL penalty, which is the k3 estimate against the starting model."""
    importance_cap: Annotated[float, Field(ge=1, lt=1e9)] = 2
    """The cap on the weight that corrects each token for the gap between the sampler and the trainer."""
    divide_by_deviation: bool = True
    """Whether advantages are divided by their group's standard deviation. False gives Dr. GRPO's advantage."""
    drop_equal_groups: bool = False
    """Whether groups whose rewards are all equal leave the loss's denominator and the backward pass, as in DAPO."""


class SelectionConfig(Section):
    """The selection loss, which teaches the model to pick the context that supports an answer."""

    weight: Weight | Literal["auto"] = "auto"
    """The weight of the selection loss beside GRPO's. `auto` sets it at each step from the two gradient norms."""
    balance: Amount = 0.5
    """With the weight `auto`, the norm of the selection loss's gradient as a share of the policy loss's."""
    clip: Amount = 5
    """The margin between the logits of the right and the wrong letter is clipped to this size."""
    pairs: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of selection questions in one optimiser step."""
    micro_batch: PositiveInt = 1
    """How many questions go through the model in one pass. More is faster for short ones."""
    both_orders: bool = False
    """Whether each pair is asked twice in a row, once in each order. That cancels a preference for one letter, which
    short runs need."""
    prefill: str = ""
    """Text that begins the answer, before the letter."""
    rl_share: Share = 0.125
    """For the `da-rl` method, the share of groups that are selection questions."""


class SftConfig(Section):
    """The `sft` method, which imitates resolved runs."""

    epochs: Annotated[float, Field(gt=0, le=1000)] = 1
    """How many times the `sft` method goes through its runs."""
    runs: PositiveInt = 8
    """The number of runs in one optimiser step."""


class LaunchConfig(Section):
    """The processes and machines that train together."""

    processes: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of training processes on each machine."""
    machines: PositiveInt = 1
    """The number of machines that train together."""
    machine_rank: NonNegativeInt = 0
    """This machine's number among them, counted from 0."""
    address: Annotated[str, Field(pattern=r"^[\w.-]+:\d{1,5}$")] | None = None
    """The first machine's `HOST:PORT`, at which the others meet it."""
    fsdp: bool = False
    """Whether the weights are sharded over the processes with FSDP. It is for a full fine-tune."""

    @property
    def world_size(self) -> int:
        return self.processes * self.machines

    def check_machines(self) -> None:
        if self.machine_rank >= self.machines or (self.machines > 1 and not self.address):
            raise InputError(
                "Several machines need `launch.address`, the first one's HOST:PORT, and each its own "
                "`launch.machine_rank`, counted from 0."
            )


class Recipe(Config):
    """The settings of `solve`, which rollouts use, and those of training. `model.name` is where it starts from."""

    train: TrainConfig = TrainConfig()
    data: DataConfig = DataConfig()
    lora: LoraConfig = LoraConfig()
    rollouts: RolloutConfig = RolloutConfig()
    visual: VisualConfig = VisualConfig()
    loss: LossConfig = LossConfig()
    selection: SelectionConfig = SelectionConfig()
    sft: SftConfig = SftConfig()
    launch: LaunchConfig = LaunchConfig()

    @property
    def uses_tasks(self) -> bool:
        return self.train.method != "sft"

    @property
    def is_visual(self) -> bool:
        return self.rollouts.kind == "visual"

    @property
    def uses_pairs(self) -> bool:
        return self.train.method not in ("sft", "grpo")

    @property
    def syncs_through_trl(self) -> bool:
        """Whether whole weights go to vLLM through TRL's own channel.

        An adapter goes as a file. TRL would merge it into bf16 weights, which rounds most of an update away.
        """
        return self.uses_tasks and self.rollouts.sampler != "local" and not self.lora.rank

    @property
    def needs_vllm(self) -> bool:
        """Whether the training processes import vLLM."""
        return self.syncs_through_trl or (self.uses_tasks and self.rollouts.sampler == "colocate")

    @property
    def rollouts_per_step(self) -> int:
        return self.rollouts.tasks * self.rollouts.group // self.rollouts.steps

    def decisive_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=_INCIDENTAL)

    def for_rollouts(self, model: str | None) -> Config:
        """Make the agent's settings for rollouts, which sample from the model's own distribution.

        Whatever defaults its makers or its server have are overridden.
        """
        plain = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        sampling = {"temperature": 1, "top_p": 1, "seed": self.train.seed, "extra": self.model.extra | plain}
        return Config(
            model=updated(self.model, **{"name": model, "api": "vllm", "window": self.train.max_tokens, **sampling}),
            agent=updated(self.agent, tries=1, best_of=1, fold=False),
            sandbox=self.sandbox,
            environment=self.environment,
        )


def load_recipe(preset: str | None, file: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and check the policy's recipe. A trained model to start from brings its own agent settings."""
    recipe = load_preset(Recipe, POLICY_PRESETS, preset, file, overrides or {})
    check_recipe(recipe)
    trained = with_trained_settings(Config(model=updated(recipe.model, base_url=None), agent=recipe.agent))
    return updated(recipe, agent=trained.agent)


def check_recipe(recipe: Recipe) -> None:
    """Refuse settings that do not fit together."""
    launch = recipe.launch
    if not recipe.model.name:
        raise InputError("Name the model to start from, with --model.")
    if recipe.is_visual and not recipe.uses_tasks and recipe.visual.reply != "short":
        raise InputError("Visual questions have no reasoning to imitate, so `sft` on them needs `visual.reply=short`.")
    if recipe.is_visual and (recipe.rollouts.ray or recipe.data.runs):
        raise InputError("Visual questions need no sandbox and take no runs. Drop --ray and --runs.")
    _check_batch_sizes(recipe)
    if recipe.uses_tasks:
        _check_sampling(recipe.model, recipe.rollouts)
    if launch.fsdp and (recipe.lora.rank or (recipe.uses_tasks and recipe.rollouts.sampler == "local")):
        raise InputError(
            "FSDP is for a full fine-tune with vLLM. Set `lora.rank=0` and another `rollouts.sampler`, or "
            "`launch.fsdp=false`."
        )
    launch.check_machines()


def _check_batch_sizes(recipe: Recipe) -> None:
    rollouts, at_once = recipe.rollouts, recipe.launch.world_size * recipe.train.micro_batch
    shared = f"{at_once} (processes times `train.micro_batch`)"
    if recipe.uses_tasks and (rollouts.tasks * rollouts.group) % (rollouts.steps * at_once):
        raise InputError(
            f"`rollouts.tasks` times `rollouts.group` must be a multiple of `rollouts.steps` times {shared}."
        )
    if recipe.uses_tasks and recipe.train.steps % rollouts.steps:
        raise InputError(f"`train.steps` must be a multiple of {rollouts.steps} (`rollouts.steps`).")
    if not recipe.uses_tasks and recipe.sft.runs % at_once:
        raise InputError(f"`sft.runs` must be a multiple of {shared}.")
    if recipe.train.method == "da-sft" and recipe.selection.pairs % at_once:
        raise InputError(f"`selection.pairs` must be a multiple of {shared}.")


def _check_sampling(model: ModelConfig, rollouts: RolloutConfig) -> None:
    if {model.temperature, model.top_p} - {None, 1}:
        raise InputError(
            "Rollouts must be sampled at temperature 1 and top-p 1, or they would not come from the policy that is "
            "trained. Drop `model.temperature` and `model.top_p`."
        )
    if set(model.extra) - {"chat_template_kwargs", "mm_processor_kwargs"}:
        raise InputError(
            "`model.extra` may hold only `chat_template_kwargs` and `mm_processor_kwargs` in training, since others "
            "change what is sampled."
        )
    if rollouts.sampler == "server" and not model.base_url:
        raise InputError("The `server` sampler needs a running vLLM. Pass --base-url.")
    if rollouts.ray and rollouts.sampler != "server":
        raise InputError("Rollouts on Ray reach the policy through a vLLM server. Pass --base-url.")
