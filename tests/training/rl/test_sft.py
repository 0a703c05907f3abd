"""Cross-entropy training, against the formula."""

import pytest
import torch
import transformers

from ctxagent.training.data.load import TrainingData
from ctxagent.training.data.sft_examples import IGNORED, SftExample
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.model import load_trainable
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.sft import sft_trainer
from ctxagent.training.starting_model import starting_model
from support.learning import flat

PROMPT = list(range(200, 230))
EXAMPLES = [
    SftExample([*PROMPT, *heard, *said], [IGNORED] * (len(PROMPT) + len(heard)) + said)
    for heard, said in [([7, 8], [11, 12, 13]), ([7, 8], [11, 14]), ([9], [15, 16, 17, 18]), ([], [7, 8])]
]


@pytest.mark.parametrize("micro_batch", [1, 2, 4])
def test_the_gradient_is_the_mean_cross_entropy_however_runs_share_a_pass(model, tmp_path, micro_batch):
    train = {"method": "sft", "micro_batch": micro_batch, "max_grad_norm": 1e6, "max_tokens": 1024}
    recipe = load_recipe("smoke", None, {"model": {"name": str(model)}, "train": train, "sft": {"runs": 4}})
    start, gradients = starting_model(recipe), []

    def gradient_of(learner):
        return flat(each.grad for each in learner.parameters() if each.requires_grad)

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(gradient_of(model))

    data = TrainingData([], [], None, EXAMPLES, {})
    trainer = sft_trainer(load_trainable(start, recipe), start.tokenizer, None, data, recipe, TrainingFolder(tmp_path))
    trainer.add_callback(Keep())
    trainer.train()

    plain, count = load_trainable(start, recipe), sum(label != IGNORED for each in EXAMPLES for label in each.labels)
    for ids, labels, _ in EXAMPLES:
        logits = plain(torch.tensor([ids])).logits[0, :-1]
        (torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum") / count).backward()
    assert (gradients[0] - gradient_of(plain)).norm() < 1e-4 * gradient_of(plain).norm()
