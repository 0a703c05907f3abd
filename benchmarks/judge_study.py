"""Both stages and the scalar variant on a 135M model. Run it again to resume; docs/results.md has the result.

    python benchmarks/judge_study.py BEST_OF_BATCH OUT

BEST_OF_BATCH is the starter policy's, from docs/results.md. Its attempts are the held-out runs.
"""

import json
import sys
from pathlib import Path

from judge_study_runs import write_runs
from study import ctxagent, practice

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Pairs at each length. They are few, so that one core is enough.
TRAINING = {"short": 22, "whole": 8, "2k": 1}
VOTED_ON = 5
SCORED = {"short": 12, "1k": 8, "2k": 3}
BRIEF = ("--set", "judge.max_reply_tokens=72", "--set", "judge.workers=64")


def once(out: Path, *arguments: object) -> Path:
    if not (done := out.with_name(f"{out.name}.json")).exists():
        done.write_text(json.dumps(ctxagent(*arguments, "--out", out)))
    return out


def build(out: Path, runs: list[Path], tasks: Path, lengths: str, limit: int, seed: int) -> Path:
    sources = [word for folder in runs for word in ("--runs", folder)]
    shape = ("--lengths", lengths, "--limit", limit, "--seed", seed, "--tokenizer", BASE)
    return once(out, "judge", "build", *sources, "--tasks", tasks, *shape)


def train(out: Path, method: str, data: list[Path], *options: object) -> Path:
    return once(out, "judge", "train", *data, "--preset", "cpu", "--method", method, *options)


def untrained_scalar(out: Path) -> Path:
    """With the very head that training starts from."""
    if not (out / "tokenizer.json").exists():
        from ctxagent.training.judge.recipe import load_judge_recipe
        from ctxagent.training.judge.trainer import load_scalar
        from ctxagent.training.starting_model import starting_model

        recipe = load_judge_recipe("cpu", None, {"lora": {"rank": 0}})
        load_scalar(start := starting_model(recipe.shared()), recipe).save_pretrained(out)
        start.tokenizer.save_pretrained(out)
    return out


def score(out: Path, model: object, items: Path, *options: object) -> None:
    rows = [json.loads(line) for line in (items / "Code.jsonl").read_text().splitlines()]
    chosen = [[row for row in rows if row["ctx_length_for_length"] == name][:size] for name, size in SCORED.items()]
    (file := out.with_name(f"{out.name}.jsonl")).write_text("".join(json.dumps(r) + "\n" for c in chosen for r in c))
    report = json.loads((once(out, "eval", "judge", file, "--model", model, *options) / "report.json").read_text())
    for name, cell in (report["by_length"] | {"all": report["overall"]}).items():
        low, high = cell["interval"]
        counts = f"of {cell['items']}, {cell['tied']} tied, {cell['unparsed']:.0%} unparsed"
        print(f"{out.name:20} {name:6} {cell['accuracy']:.0%} [{low:.0%}, {high:.0%}] {counts}", flush=True)


def main(starter: Path, out: Path) -> None:
    training, runs = write_runs(out / "mistakes")
    items = [build(out / f"items-{name}", runs, training, name, n, n) for name, n in TRAINING.items()]

    scalar = train(out / "scalar", "scalar", items, "--set", "train.batch=1")
    first = train(out / "stage-1", "sft", [once(out / "lessons", "judge", "teach", *items, "--rules")], "--steps", 30)
    ballots = build(out / "items-vote", runs, training, "short,whole", VOTED_ON, 0)
    in_form = ("--set", "judge.constrain=true", "--set", "judge.temperature=0.8", *BRIEF)
    votes = once(out / "votes", "judge", "vote", ballots, "--voter", first, "--samples", 5, *in_form)
    gently = ("--set", "train.learning_rate=1e-4", "--set", "train.batch=1")
    second = train(out / "stage-2", "logo", [votes], "--model", first, *gently)

    held_out = build(out / "items-test", [starter], Path(practice("test")), "short,whole,2k", 100, 0)
    pointwise = ("--mode", "pointwise", *BRIEF)
    score(out / "scored-scalar", scalar, held_out)
    score(out / "scored-stage-1", first, held_out, *pointwise)
    score(out / "scored-stage-2", second, held_out, *pointwise)
    score(out / "scored-base", BASE, held_out, *pointwise, "--set", "judge.constrain=true")
    score(out / "scored-new-head", untrained_scalar(out / "new-head"), held_out)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
