"""The selection term of one optimiser step."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ctxagent.agent.policies.vision import Vision
from ctxagent.evals.selection.question import Letter
from ctxagent.training.learner.gradients import gradient_norm
from ctxagent.training.losses import selection_loss
from ctxagent.training.questions import Asked, AskedOfImages, Questions
from ctxagent.training.recipe import SelectionConfig
from ctxagent.training.visual.prompts import opened


def margins_of(
    model: Any,
    questions: list[Asked | AskedOfImages],
    letters: dict[Letter, list[int]],
    device: torch.device,
    vision: Vision | None = None,
) -> torch.Tensor:
    """The LM head runs on last positions alone. A letter's score is that of its likelier spelling."""
    prompts = [opened(asked.ids, asked.files, vision.tokens if vision else None) for asked in questions]
    # No token attends to the padding that follows it, so it needs no mask.
    ids = pad_sequence([torch.tensor(prompt.ids) for prompt in prompts], batch_first=True).to(device)
    shown = vision.arguments(ids, [prompt.images for prompt in prompts]) if vision else {}
    ends, rows = torch.tensor([len(prompt.ids) - 1 for prompt in prompts], device=device), range(len(prompts))
    logits = model(input_ids=ids, **shown, logits_to_keep=ends, use_cache=False).logits[rows, rows].float()
    scores = {letter: logits[:, spellings].amax(1) for letter, spellings in letters.items()}
    signs = torch.tensor([1 if asked.correct == "A" else -1 for asked in questions], device=device)
    margins: torch.Tensor = signs * (scores["A"] - scores["B"])
    return margins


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
        its own backward, as DDP and FSDP expect, and so one pass's activations are held at a time.
        """
        config, processes, rows = self._config, accelerator.num_processes, []
        mine = [first + accelerator.process_index for first in range(0, config.pairs, processes)]
        for indexes in (mine[start : start + config.micro_batch] for start in range(0, len(mine), config.micro_batch)):
            places = [step * config.pairs + index for index in indexes]
            asked = [self._questions.at(place, self._seed, both_orders=config.both_orders) for place in places]
            margins = margins_of(model, asked, self._questions.letters, accelerator.device, self._vision)
            counts = margins.new_tensor([index < config.pairs for index in indexes])
            losses = torch.stack([selection_loss(margin, config.clip) for margin in margins.unsqueeze(1)])
            # Gradients are averaged over the processes, and this term is a mean over pairs.
            (config.weight * processes / config.pairs * (counts * losses).sum()).backward()
            rows.append(torch.stack([margins.detach(), counts], 1))
        return torch.cat(rows)
