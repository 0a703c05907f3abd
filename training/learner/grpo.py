"""TRL's GRPO trainer, fed with the agent's rollouts, and with the selection term in the same optimiser step."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import datasets
import torch
import trl
from accelerate.utils import gather_object
from torch.nn.functional import pad

from ctxagent.agent.policies.vision import Vision
from ctxagent.store.text import without_credentials
from ctxagent.store.trajectory import Image
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.learner.gradients import gradient_norm
from ctxagent.training.learner.selection import SelectionTerm
from ctxagent.training.learner.watching import Watch, common_arguments
from ctxagent.training.recipe import Recipe
from ctxagent.training.rollout import Rollout, has_equal_rewards

Collect = Callable[[Any, range], list[Rollout]]
"""From the trainer, and this process's rollout numbers in the whole run, to those rollouts."""


class ContextRLTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Without a `selection` term it is plain GRPO. With `vision`, rollouts may hold images."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        recipe: Recipe,
        folder: TrainingFolder,
        collect: Collect,
        selection: SelectionTerm | None,
        vision: Vision | None = None,
    ) -> None:
        self.vision = vision
        self.sampling_tokenizer = tokenizer
        self._images: list[
            tuple[Image, ...]
        ] = []  # For each row of the batch, or the micro-batch, that is being scored.
        self._recipe = recipe
        self._collect = collect
        self._selection = selection
        # The schedule is ours. TRL only needs a row for each group, to count its batches by.
        groups = recipe.train.steps // recipe.rollouts.steps * recipe.rollouts.tasks
        super().__init__(
            model,
            reward_funcs=_reward,
            args=_arguments(recipe, folder),
            train_dataset=datasets.Dataset.from_dict({"prompt": [""] * groups}),
            processing_class=vision.tokens.processor if vision else tokenizer,
            callbacks=[Watch(folder, "rl")],
            rollout_func=self._roll_out,
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        loss: torch.Tensor = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            values = {"grad_norm/policy": gradient_norm(model.parameters())}
            if self._selection:
                values |= self._selection.add_gradient(model, self.accelerator, self.state.global_step)
            self._record(values)
        return loss

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        """TRL applies importance weights only when it believes that it sampled with vLLM. Every sampler needs them."""
        self.use_vllm, self._images = True, inputs["shown"]
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = self.args.use_vllm

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """TRL takes no images from a rollout function. As a column of the batch, they are shuffled with their rows."""
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"shown": self._images}

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        ids: torch.Tensor,
        mask: torch.Tensor,
        kept: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Each part of the batch is scored with its images' features, and without the padding of longer parts."""
        score, size, parts = super()._get_per_token_logps_and_entropies, batch_size or len(ids), []
        for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
            length = int(mask[rows].sum(1).max())
            padding, own = ids.size(1) - length, ids[rows, :length]
            seeing = partial(model, **self.vision.arguments(own, self._images[rows])) if self.vision else model
            parts.append(score(seeing, own, mask[rows, :length], kept - padding, **options))
        if len(parts) == 1 and not padding:
            return parts[0]
        # Only the passes without a gradient come here, and they need log-probabilities alone.
        return torch.cat([pad(logprobs, (0, kept - logprobs.size(1))) for logprobs, _, _ in parts]), None, None

    def _roll_out(self, prompts: list[str], _: Any) -> dict[str, Any]:
        config = self._recipe.rollouts
        mine = self.accelerator.process_index * len(prompts)
        first = self.state.global_step // config.steps * config.tasks * config.group + mine
        rollouts = self._collect(self, range(first, first + len(prompts)))
        reports = gather_object([(each.reward, each.fault, each.scores) for each in rollouts])
        self._record(_summary(reports))
        rewards = [reward for reward, _, _ in reports]

        def is_trained(place: int) -> bool:
            group = rewards[place - place % config.group :][: config.group]
            return rewards[place] is not None and not (self._recipe.loss.drop_equal_groups and has_equal_rewards(group))

        # All but the first token count as completion. A micro-batch is then trimmed to its own length, unpadded.
        blank = Rollout([self.eos_token_ids[0]] * 2, [False] * 2, [0.0] * 2)
        rows = [rollout if is_trained(place) else blank for place, rollout in enumerate(rollouts, mine)]
        self._images = [row.images for row in rows]
        return {
            "prompt_ids": [row.ids[:1] for row in rows],
            "completion_ids": [row.ids[1:] for row in rows],
            "logprobs": [row.logprobs[1:] for row in rows],
            "env_mask": [list(map(int, row.sampled[1:])) for row in rows],
            "earned": [rollout.reward for rollout in rollouts],
        }

    def _record(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._metrics["train"][name].append(value)


def _reward(earned: list[float | None], **_: Any) -> list[float | None]:
    """TRL leaves a reward of None out of its group's baseline."""
    return earned


def _summary(reports: list[tuple[float | None, str | None, dict[str, float]]]) -> dict[str, float]:
    summary = {fault: fmean(each == fault for _, each, _ in reports) for fault in ("crashed", "too_long")}
    for name in {name for _, _, scores in reports for name in scores}:
        summary[name] = fmean(scores[name] for _, _, scores in reports if name in scores)
    return {f"rollouts/{name}": value for name, value in summary.items()}


def _arguments(recipe: Recipe, folder: TrainingFolder) -> Any:
    rollouts, loss = recipe.rollouts, recipe.loss
    arguments = common_arguments(recipe, folder, "rl", recipe.rollouts_per_step)
    # Rollouts are not stored with a checkpoint, so one is only taken where a new batch begins.
    arguments["save_steps"] = math.ceil(recipe.train.save_steps / rollouts.steps) * rollouts.steps
    # TRL saves its arguments in each checkpoint.
    server_url = without_credentials(recipe.model.base_url or "", query_mark="")
    return trl.GRPOConfig(
        **arguments,
        max_steps=recipe.train.steps,
        num_generations=rollouts.group,
        generation_batch_size=rollouts.tasks * rollouts.group,
        max_completion_length=recipe.train.max_tokens,
        shuffle_dataset=False,
        loss_type="dapo",
        epsilon=loss.clip_low,
        epsilon_high=loss.clip_high,
        delta=loss.dual_clip,
        beta=loss.kl,
        use_bias_correction_kl=False,
        scale_rewards="group" if loss.divide_by_deviation else "none",
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=loss.importance_cap,
        use_vllm=recipe.syncs_through_trl,
        vllm_mode="server" if rollouts.sampler == "server" else "colocate",
        vllm_server_base_url=server_url.rstrip("/").removesuffix("/v1") or None,
        vllm_gpu_memory_utilization=rollouts.gpu_share,
        vllm_max_model_length=recipe.train.max_tokens,
        vllm_enable_sleep_mode=torch.cuda.is_available(),
    )
