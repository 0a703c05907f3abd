"""One optimiser step of ContextRL: GRPO's policy loss on the rollouts, plus the selection loss on pairs.

TRL computes the policy loss, as `_grpo_config` sets it up. For each rollout, and each token in its `loss_mask`:

    advantage = (reward - group's mean) / (group's standard deviation + 1e-4)
    ratio     = probability now / probability when the batch was collected
    weight    = min(probability when the batch was collected / the sampler's probability, importance_cap)
    clipped   = clamp(ratio, 1 - clip_low, 1 + clip_high)
    loss      = -weight * min(min(ratio, dual_clip) * advantage, clipped * advantage) + kl * KL from the start

The policy loss is the mean over all those tokens. `SelectionTerm` adds `selection.weight` times the mean of
`selection_loss` over the step's pairs.
"""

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
from torch.nn.utils.rnn import pad_sequence

from ctxagent.common.text import without_credentials
from ctxagent.evals.probe.question import Letter
from ctxagent.models.local.vision import Vision
from ctxagent.store.trajectory import Image
from ctxagent.training.data.questions import Asked, AskedOfImages, SelectionQuestions
from ctxagent.training.data.visual import with_images
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.losses import selection_loss
from ctxagent.training.recipe import Recipe, SelectionConfig
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.steps import StepCallback, common_arguments, gradient_norm

Collect = Callable[[Any, range], list[Rollout]]
"""Takes the trainer and this process's rollout numbers in the whole run, and returns those rollouts."""


class SelectionTerm:
    """ContextRL's second loss: the model must pick the context that supports an answer, out of two."""

    def __init__(
        self, questions: SelectionQuestions, config: SelectionConfig, seed: int, vision: Vision | None = None
    ) -> None:
        self._vision = vision
        self._questions = questions
        self._config = config
        self._seed = seed

    def add_gradient(self, model: Any, accelerator: Any, step: int) -> dict[str, float]:
        """Add the gradient of this step's weighted selection loss to the policy's, and return what to log.

        It runs once a step, when the policy's gradient is complete, so accumulation does not scale it. That gradient is
        held aside meanwhile, which gives this term's own norm.
        """
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        policy_gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        margins = accelerator.gather(self._backward(model, accelerator, step))
        margins = margins[margins[:, 1] > 0, 0]
        norm = gradient_norm(parameters)
        for parameter, policy in zip(parameters, policy_gradients, strict=True):
            if policy is not None:
                parameter.grad = policy if parameter.grad is None else policy.add_(parameter.grad)
        return {
            "selection/loss": float(selection_loss(margins, self._config.clip)),
            "selection/margin": float(margins.mean()),
            "selection/accuracy": float((margins > 0).float().mean()),
            "grad_norm/selection": norm,
        }

    def _backward(self, model: Any, accelerator: Any, step: int) -> torch.Tensor:
        """Run this process's pairs forward and backward. Return [pairs, 2]: each margin, and whether it counts.

        All processes must make the same number of passes, so some may make one that does not count. Each forward has
        its own backward, as DDP and FSDP expect, and so one pass's activations are held at a time.
        """
        config, processes, rows = self._config, accelerator.num_processes, []
        mine = [first + accelerator.process_index for first in range(0, config.pairs, processes)]
        for indexes in (mine[start : start + config.micro_batch] for start in range(0, len(mine), config.micro_batch)):
            places = [step * config.pairs + index for index in indexes]
            asked = [self._questions.at(place, self._seed, both_orders=config.both_orders) for place in places]
            margins = selection_margins(model, asked, self._questions.letters, accelerator.device, self._vision)
            counts = margins.new_tensor([index < config.pairs for index in indexes])
            losses = torch.stack([selection_loss(margin, config.clip) for margin in margins.unsqueeze(1)])
            # Gradients are averaged over the processes, and this term is a mean over pairs.
            (config.weight * processes / config.pairs * (counts * losses).sum()).backward()
            rows.append(torch.stack([margins.detach(), counts], 1))
        return torch.cat(rows)


def selection_margins(
    model: Any,
    questions: list[Asked | AskedOfImages],
    letters: dict[Letter, list[int]],
    device: torch.device,
    vision: Vision | None = None,
) -> torch.Tensor:
    """Compute the right letter's logit less the wrong letter's, [questions].

    The LM head runs on last positions alone. A letter's score is that of its likelier spelling.
    """
    prompts = [with_images(asked.ids, asked.files, vision.tokens if vision else None) for asked in questions]
    # No token attends to the padding that follows it, so it needs no mask.
    ids = pad_sequence([torch.tensor(prompt.ids) for prompt in prompts], batch_first=True).to(device)
    image_inputs = vision.arguments(ids, [prompt.images for prompt in prompts]) if vision else {}
    ends, rows = torch.tensor([len(prompt.ids) - 1 for prompt in prompts], device=device), range(len(prompts))
    logits = model(input_ids=ids, **image_inputs, logits_to_keep=ends, use_cache=False).logits[rows, rows].float()
    scores = {letter: logits[:, spellings].amax(1) for letter, spellings in letters.items()}
    signs = torch.tensor([1 if asked.correct == "A" else -1 for asked in questions], device=device)
    margins: torch.Tensor = signs * (scores["A"] - scores["B"])
    return margins


class ContextRLTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's GRPO trainer on our rollouts. Without a `selection` term it is plain GRPO.

    With `vision`, rollouts may hold images.
    """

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
        self.image_tokens = vision.tokens if vision else None
        self.sampling_tokenizer = tokenizer
        self.adapter_vllm: Any = None  # The colocated sampler starts it, and it lives as long as the trainer.
        # Each row's images, for the batch or the micro-batch that is being scored.
        self._images: list[tuple[Image, ...]] = []
        self._recipe = recipe
        self._collect = collect
        self._selection = selection
        # The schedule is ours. TRL only needs a row for each group, to count its batches by.
        groups = recipe.train.steps // recipe.rollouts.steps * recipe.rollouts.tasks
        super().__init__(
            model,
            reward_funcs=_reward,
            args=_grpo_config(recipe, folder),
            train_dataset=datasets.Dataset.from_dict({"prompt": [""] * groups}),
            processing_class=vision.tokens.processor if vision else tokenizer,
            callbacks=[StepCallback(folder, "rl")],
            rollout_func=self._roll_out,
        )

    def _roll_out(self, prompts: list[str], _: Any) -> dict[str, Any]:
        """Collect a batch, in the columns that TRL reads. It then computes the advantages from `rewards`."""
        config = self._recipe.rollouts
        offset = self.accelerator.process_index * len(prompts)
        first = self.state.global_step // config.steps * config.tasks * config.group + offset
        rollouts = self._collect(self, range(first, first + len(prompts)))
        reports = gather_object([(each.reward, each.fault, each.scores) for each in rollouts])
        self._record(_rollout_metrics(reports))
        rewards = [reward for reward, _, _ in reports]

        def is_trained(place: int) -> bool:
            group = rewards[place - place % config.group :][: config.group]
            is_dropped = self._recipe.loss.drop_equal_groups and len(set(group) - {None}) < 2
            return rewards[place] is not None and not is_dropped

        masked_out = Rollout([self.eos_token_ids[0]] * 2, [False] * 2, [0.0] * 2)
        rows = [rollout if is_trained(place) else masked_out for place, rollout in enumerate(rollouts, offset)]
        self._images = [row.images for row in rows]
        # All but the first token count as completion. A micro-batch is then trimmed to its own length, unpadded.
        return {
            "prompt_ids": [row.ids[:1] for row in rows],
            "completion_ids": [row.ids[1:] for row in rows],
            "logprobs": [row.logprobs[1:] for row in rows],
            "env_mask": [list(map(int, row.loss_mask[1:])) for row in rows],
            "rewards": [rollout.reward for rollout in rollouts],
        }

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """Add the images, which TRL takes from no rollout function, as a column that is shuffled with the rows."""
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"rollout_images": self._images}

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        """Backpropagate one micro-batch's policy loss. After the step's last, add the selection term."""
        loss: torch.Tensor = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            values = {"grad_norm/policy": gradient_norm(model.parameters())}
            if self._selection:
                values |= self._selection.add_gradient(model, self.accelerator, self.state.global_step)
            self._record(values)
        return loss

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        """Compute the policy loss with importance weights, which TRL applies only if it believes that vLLM sampled."""
        self.use_vllm, self._images = True, inputs["rollout_images"]
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = self.args.use_vllm

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Score each part of the batch with its images' features, and without the padding of longer parts."""
        score, size, parts = super()._get_per_token_logps_and_entropies, batch_size or len(ids), []
        for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
            length = int(attention_mask[rows].sum(1).max())
            padding, trimmed = ids.size(1) - length, ids[rows, :length]
            forward = partial(model, **self.vision.arguments(trimmed, self._images[rows])) if self.vision else model
            parts.append(score(forward, trimmed, attention_mask[rows, :length], logits_to_keep - padding, **options))
        if len(parts) == 1 and not padding:
            return parts[0]
        # Only the passes without a gradient come here, and they need log-probabilities alone.
        return (
            torch.cat([pad(logprobs, (0, logits_to_keep - logprobs.size(1))) for logprobs, _, _ in parts]),
            None,
            None,
        )

    def _record(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._metrics["train"][name].append(value)


def _reward(rewards: list[float | None], **_: Any) -> list[float | None]:
    """Hand TRL the rewards that the rollouts came with. It leaves a None out of its group's baseline."""
    return rewards


def _rollout_metrics(reports: list[tuple[float | None, str | None, dict[str, float]]]) -> dict[str, float]:
    summary = {fault: fmean(each == fault for _, each, _ in reports) for fault in ("crashed", "too_long")}
    for name in {name for _, _, scores in reports for name in scores}:
        summary[name] = fmean(scores[name] for _, _, scores in reports if name in scores)
    return {f"rollouts/{name}": value for name, value in summary.items()}


def _grpo_config(recipe: Recipe, folder: TrainingFolder) -> Any:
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
