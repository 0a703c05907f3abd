"""SmolVLM before and after `grpo` and `contextrl`. Run it again to resume; docs/results.md has the result.

python benchmarks/image_study.py OUT
"""

import asyncio
import json
import sys
from collections import defaultdict
from fractions import Fraction
from pathlib import Path
from statistics import mean
from typing import Any

from study import ctxagent, shown

from ctxagent.common.events import ignore
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.visual_questions import read_visual_questions
from ctxagent.evals.statistics import paired_interval, wilson_interval
from ctxagent.models.local.loading import load_model, load_vision
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.tokens import Sampling
from ctxagent.training.data.visual import as_tasks, reply_tokens
from ctxagent.training.practice.build import practice_charts
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.rollouts import answer_question

PRESET = "cpu-vl"
STEPS = 64
HELD_OUT_PAIRS = 80
HALF = Fraction(1, 2)
RECIPE = load_recipe(PRESET)


async def greedy_answers(name: str, pairs: Path) -> list[bool]:
    model, tokenizer = load_model(name)
    vision = load_vision(name, model, tokenizer, RECIPE.model)
    assert vision
    engine, sampling = Sampler(model, tokenizer, vision), Sampling(reply_tokens(RECIPE), temperature=0)
    tasks = await as_tasks(list(read_visual_questions(str(pairs))), RECIPE, tokenizer, vision.tokens)
    answers = (answer_question(task, sampling, engine, RECIPE, tokenizer, vision.tokens) for task in tasks)
    return [bool(rollout.scores["accuracy"]) for rollout, _ in await asyncio.gather(*answers)]


def by_couple(pairs: list[Any], scores: list[Any]) -> list[Fraction]:
    """Two mirrored pairs share their images, so they are one sample."""
    couples = defaultdict(list)
    for pair, score in zip(pairs, scores, strict=True):
        couples[frozenset((pair.supporting, pair.near_miss))].append(Fraction(score))
    return [mean(scores) for scores in couples.values()]


def flattened(key: str, value: Any) -> list[str]:
    if not isinstance(value, dict):
        return ["--set", f"{key}={json.dumps(value)}"]
    return [word for name, each in value.items() for word in flattened(f"{key}.{name}", each)]


def rate(scores: list[Fraction]) -> str:
    return shown(value := float(mean(scores)), wilson_interval(value, len(scores)))


def main(out: Path) -> None:
    models = {"before": str(RECIPE.model.name)}
    for method in ("grpo", "contextrl"):
        ctxagent("train", "--preset", PRESET, "--method", method, "--steps", STEPS, "--out", out / method)
        models[method] = str(out / method)
    file = asyncio.run(practice_charts(HELD_OUT_PAIRS, "test", ignore))
    pairs: list[Any] = list(read_pairs(str(file)))
    image_settings = flattened("model.extra", RECIPE.model.extra)
    named = [word for model in models.values() for word in ("--model", model)]
    ctxagent("eval", "probe", file, *named, *image_settings, "--out", out / "probe")
    kept = list(map(json.loads, (out / "probe/answers.jsonl").read_text().splitlines()))

    scores: dict[str, dict[str, list[Any]]] = {}
    for label, model in models.items():
        if not (saved := out / f"answers-{label}.json").exists():
            saved.write_text(json.dumps(asyncio.run(greedy_answers(model, file))))
        right = defaultdict(list)
        for answer in (each for each in kept if Path(each["label"]).name == Path(model).name):
            right[answer["pair"]].append(HALF if answer["choice"] == "tie" else answer["choice"] == answer["correct"])
        scores[label] = {
            "selection": [Fraction(sum(right[pair.id]), 2) for pair in pairs],
            "both orders": [sum(right[pair.id]) == 2 for pair in pairs],
            "questions": json.loads(saved.read_text()),
        }
    for kind in ("all", *sorted({pair.kind for pair in pairs})):
        chosen = [n for n, pair in enumerate(pairs) if kind in ("all", pair.kind)]
        for label, own in scores.items():
            couples = {
                name: by_couple([pairs[n] for n in chosen], [each[n] for n in chosen]) for name, each in own.items()
            }
            print(f"{kind}, {label}:", "; ".join(f"{name} {rate(each)}" for name, each in couples.items()))
    for first, second in (("before", "grpo"), ("before", "contextrl"), ("grpo", "contextrl")):
        for name in ("selection", "questions"):
            both = (by_couple(pairs, scores[label][name]) for label in (first, second))
            gains = [later - earlier for earlier, later in zip(*both, strict=True)]
            print(f"{name}, {second} less {first}:", shown(float(mean(gains)), paired_interval(gains)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
