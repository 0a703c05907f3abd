"""One optimiser step of ContextRL: GRPO's policy loss on the rollouts, plus the selection loss on pairs.

TRL computes the policy loss, as `_grpo_config` sets it up. For each rollout, and each token in its `loss_mask`:

    advantage = (reward - group's mean) / (group's standard deviation + 1e-4)
    ratio     = probability now / probability when the batch was collected
    weight    = min(probability when the batch was collected / the sampler's probability, importance_cap)
    clipped   = clamp(ratio, 1 - clip_low, 1 + clip_high)
    loss      = -weight * min(min(ratio, dual_clip) * advantage, clipped * advantage) + kl * KL from the start

The policy loss is the mean over all those tokens. `SelectionTerm` adds `selection_weight` times the mean of
`selection_loss` over the step's pairs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import datasets
import torch
import trl
from accelerate.utils import gather_object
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
from ctxagent.training.rl.passes import Passes, Row, Scores, rows_of, score
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.steps import StepCallback, common_arguments, gradient_norm

_STEPS_AVERAGED = 10
_FIRST_WEIGHT = 0.1
# Once the pairs are learnt their gradient vanishes, and what is left of it must not be blown up.
_MAX_WEIGHT = 10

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

    def add_gradient(
        self, model: Any, accelerator: Any, step: int, history: Sequence[Mapping[str, float]]
    ) -> dict[str, float]:
        """Add the gradient of this step's weighted selection loss to the policy's, and return what to log.

        The policy's gradient is held aside meanwhile, which gives this term's own norm. `history` holds what each step
        has logged, and ends with this one's.
        """
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        policy_gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        margins = accelerator.gather(self._backward(model, accelerator, step))
        margins = margins[margins[:, 1] > 0, 0]
        norm = gradient_norm(parameters)
        weight = selection_weight(self._config, [*history, {"grad_norm/selection_unweighted": norm}])
        for parameter, policy in zip(parameters, policy_gradients, strict=True):
            if parameter.grad is not None:
                parameter.grad.mul_(weight)
            if policy is not None:
                parameter.grad = policy if parameter.grad is None else policy.add_(parameter.grad)
        return {
            "selection/loss": float(selection_loss(margins, self._config.clip)),
            "selection/margin": float(margins.mean()),
            "selection/accuracy": float((margins > 0).float().mean()),
            "selection/weight": weight,
            "grad_norm/selection": weight * norm,
            "grad_norm/selection_unweighted": norm,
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
            (processes / config.pairs * (counts * losses).sum()).backward()
            rows.append(torch.stack([margins.detach(), counts], 1))
        return torch.cat(rows)


def selection_weight(config: SelectionConfig, history: Sequence[Mapping[str, float]]) -> float:
    """Give the weight that was set, or else the one that makes this term's gradient `balance` times the policy's.

    Both norms are means over the last steps that had one, so the term still trains on a step of equal rewards.
    """
    if config.weight != "auto":
        return config.weight
    policy, selection = (
        [step[name] for step in history if step.get(name)][-_STEPS_AVERAGED:]
        for name in ("grad_norm/policy", "grad_norm/selection_unweighted")
    )
    if not policy or not selection:
        return _FIRST_WEIGHT
    return min(_MAX_WEIGHT, config.balance * fmean(policy) / fmean(selection))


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
        # Each row's images, for the batch or the step that is being scored.
        self._images: list[tuple[Image, ...]] = []
        self._loss_mask = torch.empty(0)  # Of the batch that was last collected.
        self._rows: list[Row] | None = None  # Of the pass whose loss is being computed.
        self._passes = Passes.of(model, recipe.train.micro_batch, recipe.train.max_tokens, has_images=bool(vision))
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
        is_equal = [len(set(rewards[n : n + config.group]) - {None}) < 2 for n in range(0, len(rewards), config.group)]
        self._record({"rollouts/equal_groups": fmean(is_equal)})

        def is_trained(place: int) -> bool:
            is_dropped = self._recipe.loss.drop_equal_groups and is_equal[place // config.group]
            return rewards[place] is not None and not is_dropped

        masked_out = Rollout([self.eos_token_ids[0]] * 2, [False] * 2, [0.0] * 2)
        rows = [rollout if is_trained(place) else masked_out for place, rollout in enumerate(rollouts, offset)]
        self._images = [row.images for row in rows]
        self._loss_mask = pad_sequence([torch.tensor(row.loss_mask[1:]) for row in rows], batch_first=True)
        # All but the first token count as completion, so that rows are padded on the right alone.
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
        """Backpropagate the policy loss of one optimiser step, and then add the selection term."""
        loss: torch.Tensor = super().training_step(model, inputs, num_items_in_batch)
        values = {"grad_norm/policy": gradient_norm(model.parameters())}
        if self._selection:
            history = [*self.state.log_history, values]
            values |= self._selection.add_gradient(model, self.accelerator, self.state.global_step, history)
        self._record(values)
        return loss

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
        """Compute the policy loss pass by pass. All but the last are backpropagated here, to free their activations."""
        self._images, loss_mask = inputs["rollout_images"], inputs["completion_mask"] * inputs["tool_mask"]
        *earlier, last = self._plan(torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1), loss_mask)
        total = 0.0
        for rows in earlier:
            loss = self._loss_of(model, inputs, rows)
            self.accelerator.backward(loss)
            total += loss.item()
        return self._loss_of(model, inputs, last) + total

    def _loss_of(self, model: Any, inputs: Any, rows: list[Row]) -> Any:
        """Have TRL compute these rows' share of the loss. The others are masked, since it gathers a value per row."""
        numbers, mask = [row.number for row in rows], torch.zeros_like(inputs["tool_mask"])
        mask[numbers] = inputs["tool_mask"][numbers]
        # TRL applies importance weights only if it believes that vLLM sampled.
        self.use_vllm, self._rows = True, rows
        try:
            return self._compute_loss(model, inputs | {"tool_mask": mask})
        finally:
            self.use_vllm, self._rows = self.args.use_vllm, None

    def _get_per_token_logps_and_entropies(self, model: Any, ids: torch.Tensor, *_: Any, **options: Any) -> Any:
        """Score the rows of the current pass. Outside one, TRL wants a whole batch under an earlier policy."""
        if self._rows is not None:
            return self._score(model, ids, self._rows, options["compute_aux_loss"])
        passes = self._plan(ids, self._loss_mask.to(ids.device))
        return sum(self._score(model, ids, rows, False).logprobs for rows in passes), None, None

    def _plan(self, ids: torch.Tensor, loss_mask: torch.Tensor) -> list[list[Row]]:
        """Deal this process's rollouts into as many passes as any process needs."""
        passes = self._passes.plan(rows_of(ids, loss_mask))
        return passes + [[]] * (max(1, *gather_object([len(passes)])) - len(passes))

    def _score(self, model: Any, ids: torch.Tensor, rows: list[Row], with_router_loss: bool) -> Scores:
        layout = self._passes.lay_out(rows, ids.device)
        arguments: dict[str, Any] = {"output_router_logits": True} if with_router_loss else {}
        if self.vision:
            images = [self._images[row.number] for row in rows] or [()]
            arguments |= self.vision.arguments(layout.inputs["input_ids"], images)
        scores = score(model, self.accelerator, layout, ids[:, 1:].shape, **arguments)
        if scores.router_loss is None:
            return scores
        return scores._replace(router_loss=scores.router_loss * len(rows) / len(ids))  # TRL expects one pass a step.

    def _record(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._metrics["train"][name].append(value)


def _reward(rewards: list[float | None], **_: Any) -> list[float | None]:
    """Hand TRL the rewards that the rollouts came with. It leaves a None out of its group's baseline."""
    return rewards


def _rollout_metrics(reports: list[tuple[float | None, str | None, dict[str, float]]]) -> dict[str, float]:
    names = {name for _, _, scores in reports for name in scores}
    summary = {name: fmean(scores[name] for _, _, scores in reports if name in scores) for name in names}
    summary["crashed"] = fmean(fault == "crashed" for _, fault, _ in reports)
    summary["too_long"] = fmean(fault == "too_long" or scores.get("too_long", 0) for _, fault, scores in reports)
    return {f"rollouts/{name}": value for name, value in summary.items()}


def _grpo_config(recipe: Recipe, folder: TrainingFolder) -> Any:
    rollouts, loss = recipe.rollouts, recipe.loss
    arguments = common_arguments(recipe, folder, "rl", recipe.rollouts_per_step)
    # TRL hands over a step's rollouts at once, and `Passes` deals them out.
    arguments["per_device_train_batch_size"] = recipe.rollouts_per_step // recipe.launch.world_size
    arguments["gradient_accumulation_steps"] = 1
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
