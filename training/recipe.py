"""Every setting of a training run, and the presets. `docs/training.md` describes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.trained import with_trained_settings
from ctxagent.store.config import Amount, Config, Section
from ctxagent.training.presets import POLICY_PRESETS, load_preset

Method = Literal["contextrl", "grpo", "da-sft", "da-rl", "sft"]
ReplyForm = Literal["reasoned", "short"]
Weight = Annotated[float, Field(ge=0, lt=1e9)]
Share = Annotated[float, Field(gt=0, lt=1)]

# These can change between a run and its resumption without changing what is learnt.
_INCIDENTAL: dict[str, Any] = {
    "train": {"save_steps", "keep_checkpoints", "report_to", "recompute", "micro_batch"},
    "rollouts": {"workers", "ray", "gpu_share", "keep"},
    "selection": {"micro_batch"},
    "launch": {"machine_rank", "address"},
    "model": {"api_key", "base_url", "retries", "request_timeout"},
    **dict.fromkeys(("data", "judge", "sandbox", "serve", "share", "version"), True),
}


class TrainConfig(Section):
    method: Method = "contextrl"
    steps: Annotated[int, Field(ge=1, le=100_000)] = 100
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    learning_rate: Amount = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    max_grad_norm: Amount = 1
    max_tokens: Annotated[int, Field(ge=1024)] = 32_768
    micro_batch: PositiveInt = 1
    recompute: bool = True
    save_steps: PositiveInt = 10
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2
    report_to: list[Literal["tensorboard", "wandb"]] = []


class DataConfig(Section):
    tasks: list[str] = []
    pairs: list[str] = []
    runs: list[str] = []
    practice: PositiveInt | None = None
    allow_evaluation: bool = False


class LoraConfig(Section):
    """A rank of 0 is a full fine-tune."""

    rank: Annotated[int, Field(ge=0, le=512)] = 32
    layers: PositiveInt | None = None


class RolloutConfig(Section):
    kind: Literal["agent", "visual"] = "agent"
    sampler: Literal["local", "colocate", "server"] = "local"
    tasks: Annotated[int, Field(ge=1, le=4096)] = 8
    group: Annotated[int, Field(ge=2, le=1024)] = 8
    steps: PositiveInt = 1
    workers: Annotated[int, Field(ge=1, le=4096)] = 64
    ray: str | None = None
    test_timeout: Amount = 600
    grounding_weight: Weight = 0
    gpu_share: Share = 0.45
    keep: NonNegativeInt = 20


class VisualConfig(Section):
    reply: ReplyForm = "reasoned"
    prefill: str = ""


class LossConfig(Section):
    clip_low: Share = 0.2
    clip_high: Amount = 0.28
    dual_clip: Annotated[float, Field(ge=2, lt=1e9)] = 10
    kl: Weight = 0
    importance_cap: Annotated[float, Field(ge=1, lt=1e9)] = 2
    divide_by_deviation: bool = True
    drop_equal_groups: bool = False


class SelectionConfig(Section):
    weight: Weight = 0.005
    clip: Amount = 5
    pairs: Annotated[int, Field(ge=1, le=4096)] = 8
    micro_batch: PositiveInt = 1
    both_orders: bool = False
    prefill: str = ""
    rl_share: Share = 0.125


class SftConfig(Section):
    epochs: Annotated[float, Field(gt=0, le=1000)] = 1
    runs: PositiveInt = 8


class LaunchConfig(Section):
    """`processes` is for each machine."""

    processes: Annotated[int, Field(ge=1, le=64)] = 1
    machines: PositiveInt = 1
    machine_rank: NonNegativeInt = 0
    address: Annotated[str, Field(pattern=r"^[\w.-]+:\d{1,5}$")] | None = None
    fsdp: bool = False

    @property
    def world_size(self) -> int:
        return self.processes * self.machines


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
        """An adapter goes to a server as a file. Whole weights go through TRL's own channel, which needs vLLM here."""
        sampler = self.rollouts.sampler
        return self.uses_tasks and (sampler == "colocate" or (sampler == "server" and not self.lora.rank))

    @property
    def rollouts_per_step(self) -> int:
        return self.rollouts.tasks * self.rollouts.group // self.rollouts.steps

    def decisive_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=_INCIDENTAL)

    def for_rollouts(self, model: str | None) -> Config:
        """Sampling is from the model's own distribution, whatever defaults its makers or its server have."""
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
    model, rollouts, launch, micro_batch = recipe.model, recipe.rollouts, recipe.launch, recipe.train.micro_batch
    at_once = launch.world_size * micro_batch
    shared = f"{at_once} (processes times `train.micro_batch`)"
    rl = recipe.uses_tasks
    problems = {
        "Name the model to start from, with --model.": not model.name,
        "Rollouts must be sampled at temperature 1 and top-p 1, or they would not come from the policy that is "
        "trained. Drop `model.temperature` and `model.top_p`.": rl and {model.temperature, model.top_p} - {None, 1},
        "`model.extra` may hold only `chat_template_kwargs` and `mm_processor_kwargs` in training, since others "
        "change what is sampled.": rl and set(model.extra) - {"chat_template_kwargs", "mm_processor_kwargs"},
        "Visual questions have no reasoning to imitate, so `sft` on them needs `visual.reply=short`.": not rl
        and recipe.is_visual
        and recipe.visual.reply != "short",
        "Visual questions need no sandbox and take no runs. Drop --ray and --runs.": recipe.is_visual
        and (rollouts.ray or recipe.data.runs),
        f"`rollouts.tasks` times `rollouts.group` must be a multiple of `rollouts.steps` times {shared}.": rl
        and (rollouts.tasks * rollouts.group) % (rollouts.steps * at_once),
        f"`train.steps` must be a multiple of {rollouts.steps} (`rollouts.steps`).": rl
        and recipe.train.steps % rollouts.steps,
        f"`sft.runs` must be a multiple of {shared}.": not rl and recipe.sft.runs % at_once,
        f"`selection.pairs` must be a multiple of {shared}.": recipe.train.method == "da-sft"
        and recipe.selection.pairs % at_once,
        "The `server` sampler needs a running vLLM. Pass --base-url.": rl
        and rollouts.sampler == "server"
        and not model.base_url,
        "Rollouts on Ray reach the policy through a vLLM server. Pass --base-url.": rl
        and rollouts.ray
        and rollouts.sampler != "server",
        "FSDP is for a full fine-tune with vLLM. Set `lora.rank=0` and another `rollouts.sampler`, or "
        "`launch.fsdp=false`.": launch.fsdp and (recipe.lora.rank or (rl and rollouts.sampler == "local")),
        "Several machines need `launch.address`, the first one's HOST:PORT, and each its own "
        "`launch.machine_rank`, counted from 0.": launch.machine_rank >= launch.machines
        or (launch.machines > 1 and not launch.address),
    }
    if problem := next((message for message, applies in problems.items() if applies), None):
        raise InputError(problem)
