"""The four methods from one warm start, on the practice data. Run it again to resume; docs/results.md has the result.

python benchmarks/study.py OUT
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.summary import compare
from ctxagent.evals.statistics import wilson_interval
from ctxagent.store import read_trajectory
from ctxagent.store.training import read_metrics

WEIGHTS = (1.0, 10.0)
DEVELOPMENT_PAIRS = 30
HELD_OUT_TASKS = 50
WARM_START = ("sft.epochs=0.6", "train.learning_rate=1e-3", "train.schedule=linear", "train.warmup_steps=5")


def ctxagent(*arguments: object) -> Any:
    command = [str(Path(sys.executable).with_name("ctxagent")), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def practice(split: str, *options: str) -> str:
    return str(ctxagent("tasks", "practice", "--split", split, *options)["out"])


def train(out: Path, method: str, start: Path | None, *settings: str) -> Path:
    options = [word for setting in settings for word in ("--set", setting)] + (["--model", start] if start else [])
    ctxagent("train", "--preset", "cpu", "--method", method, *options, "--out", out)
    return out


def probe(model: Path, split: str, *options: object) -> Any:
    pairs, out = practice(split, "--pairs"), f"{model}-probe-{split}"
    return ctxagent("eval", "probe", pairs, "--model", model, *options, "--out", out)["models"][0]


def solve(model: Path) -> BatchFolder:
    options = (
        "--set",
        "model.seed=0",
        "--workers",
        16,
        "--limit",
        HELD_OUT_TASKS,
        "--out",
        out := Path(f"{model}-tasks"),
    )
    ctxagent("eval", "swebench", "--tasks", practice("test"), "--model", model, *options)
    return BatchFolder(out)


def citations_are_valid(batch: BatchFolder) -> list[bool]:
    """For each attempt that cited anything."""
    runs = (read_trajectory(batch.attempt(outcome.instance_id, 1)) for outcome in batch.outcomes())
    cited = ([c.verdict for step in run.steps for reply in step.replies for c in reply.citations] for run in runs)
    return [set(verdicts) == {"valid"} for verdicts in cited if verdicts]


def shown(rate: float, interval: tuple[float, float]) -> str:
    return f"{100 * rate:.1f} [{100 * interval[0]:.0f}, {100 * interval[1]:.0f}]"


def share(flags: list[bool]) -> str:
    rate = sum(flags) / max(1, len(flags))
    return f"{shown(rate, wilson_interval(rate, len(flags)))} of {len(flags)}"


def main(out: Path) -> None:
    warm = train(out / "warm", "sft", None, *WARM_START)
    arms = {method: train(out / method, method, warm) for method in ("da-sft", "grpo", "da-rl")}
    tried = {w: train(out / f"contextrl-{w:g}", "contextrl", warm, f"selection.weight={w}") for w in WEIGHTS}
    scores = {w: probe(model, "dev", "--limit", DEVELOPMENT_PAIRS)["accuracy"] for w, model in tried.items()}
    for weight, score in scores.items():
        print(f"Weight {weight:g} on the development pairs: {shown(score['value'], score['interval'])}")
    arms["contextrl"] = tried[max(WEIGHTS, key=lambda weight: scores[weight]["value"])]

    batches = {method: solve(model) for method, model in arms.items()}
    print("| Method | Resolved | Valid citations | Selection | Minutes |\n|---|---|---|---|---|")
    for method, model in arms.items():
        resolved = share([outcome.status == "resolved" for outcome in batches[method].outcomes()])
        accuracy = probe(model, "test")["accuracy"]
        selection = shown(accuracy["value"], accuracy["interval"])
        minutes = sum(step.seconds for step in read_metrics(model)) / 60
        print(
            f"| {method} | {resolved} | {share(citations_are_valid(batches[method]))} | {selection} | {minutes:.0f} |"
        )
    print("contextrl against grpo:", compare(batches["grpo"].outcomes(), batches["contextrl"].outcomes()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
