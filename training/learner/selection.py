"""The selection term of one optimiser step."""

from typing import Any

import torch

from ctxagent.agent.policies.vision import Vision
from ctxagent.evals.selection.question import Letter
from ctxagent.training.learner.gradients import gradient_norm
from ctxagent.training.losses import selection_loss
from ctxagent.training.questions import Asked, AskedOfImages, Questions
from ctxagent.training.recipe import SelectionConfig
from ctxagent.training.visual.prompts import opened


def margin_of(
    model: Any,
    asked: Asked | AskedOfImages,
    letters: dict[Letter, list[int]],
    device: torch.device,
    vision: Vision | None = None,
) -> torch.Tensor:
    """The LM head runs on the last position alone. A letter's score is that of its likelier spelling."""
    prompt = opened(asked.ids, asked.files, vision.tokens if vision else None)
    ids = torch.tensor([prompt.ids], device=device)
    shown = vision.arguments(ids, [prompt.images]) if vision else {}
    logits = model(input_ids=ids, **shown, logits_to_keep=1, use_cache=False).logits[0, -1].float()
    scores = {letter: logits[spellings].max() for letter, spellings in letters.items()}
    margin: torch.Tensor = scores["A"] - scores["B"]
    return margin if asked.correct == "A" else -margin


class SelectionTerm:
    def __init__(self, questions: Questions, config: SelectionConfig, seed: int, vision: Vision | None = None) -> None:
        self._vision = vision
        self._questions = questions
        self._config = config
        self._seed = seed

    def add_gradient(self, model: Any, accelerator: Any, step: int) -> dict[str, float]:
        """Adds the weight times the gradient of the mean over this step's pairs, and returns what to log.

        It runs once a step, when the policy's gradient is complete, so accumulation does not scale it. That gradient
        is held aside meanwhile, which gives this term's own norm.
        """
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        held = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        margins = accelerator.gather(self._backward(model, accelerator, step))
        margins = margins[margins[:, 1] > 0, 0]
        norm = gradient_norm(parameters)
        for parameter, policy in zip(parameters, held, strict=True):
            if policy is not None:
                parameter.grad = policy if parameter.grad is None else policy.add_(parameter.grad)
        return {
            "selection/loss": float(selection_loss(margins, self._config.clip)),
            "selection/margin": float(margins.mean()),
            "selection/accuracy": float((margins > 0).float().mean()),
            "grad_norm/selection": norm,
        }

    def _backward(self, model: Any, accelerator: Any, step: int) -> torch.Tensor:
        """This process's margins, each beside whether it counts.

        All processes must make the same number of passes, so some may make one that does not count. Each forward has
        its own backward, as DDP and FSDP expect, and so one question's activations are held at a time.
        """
        config, processes, rows = self._config, accelerator.num_processes, []
        for first in range(0, config.pairs, processes):
            index = first + accelerator.process_index
            counts = index < config.pairs
            asked = self._questions.at(step * config.pairs + index, self._seed, both_orders=config.both_orders)
            margin = margin_of(model, asked, self._questions.letters, accelerator.device, self._vision)
            # Gradients are averaged over the processes, and this term is a mean over pairs.
            scale = counts * config.weight * processes / config.pairs
            (scale * selection_loss(margin[None], config.clip)).backward()
            rows.append([float(margin.detach()), counts])
        return torch.tensor(rows, device=accelerator.device)
