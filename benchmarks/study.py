"""The warm start, `grpo` and `contextrl` on the practice data. Run it again to resume.

python benchmarks/study.py OUT [--split dev] [--limit N] [--arms warm contextrl]

Both methods start from the warm start, and sample the same number of rollouts on the same tasks. Each arm then has one
try of three steps at each held-out task. Choose settings with `--split dev`, never on the test split.
"""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from scripted import CTXAGENT

from ctxagent.common.diffs import read_hunks
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.summary import compare
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.evals.statistics import wilson_interval
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store import read_trajectory
from ctxagent.store.task import Task
from ctxagent.training.practice.tasks import changed_line

ARMS = ("warm", "grpo", "contextrl")
FIRST_TRY = ("--tries=1", "--max-steps=3", "--set=model.temperature=0.6", "--set=model.seed=0", "--workers=16")
TEST_TIMEOUT = "--test-timeout=15"  # A wrong fix can make a loop endless.
ENDINGS = ("resolved", "wrong fix of the faulty line", "wrong line", "no patch")
PAIRS = 200


def ctxagent(*arguments: object) -> Any:
    done = subprocess.run([CTXAGENT, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def practice(split: str, *options: str) -> str:
    return str(ctxagent("tasks", "practice", "--split", split, *options)["out"])


def trained(out: Path, arm: str) -> Path:
    options = ["--preset=starter"] if arm == "warm" else ["--preset=cpu", f"--method={arm}", f"--model={out / 'warm'}"]
    ctxagent("train", *options, "--out", out / arm)
    return out / arm


def first_tries(model: Path, split: str, limit: int) -> BatchFolder:
    out = Path(f"{model}-{split}")
    ctxagent(
        "eval",
        "swebench",
        "--tasks",
        practice(split),
        "--limit",
        limit,
        "--model",
        model,
        *FIRST_TRY,
        TEST_TIMEOUT,
        "--out",
        out,
    )
    return BatchFolder(out)


def ending(task: Task, status: str, run: Path) -> str:
    """Tell a wrong fix from a failure of form, after which the gate or the tools have let no edit through."""
    removed = [
        line[1:] for hunk in read_hunks((run / "patch.diff").read_text()) for line in hunk.lines if line[0] == "-"
    ]
    if status in ("resolved", "empty_patch"):
        return ENDINGS[0 if status == "resolved" else 3]
    return ENDINGS[1 if changed_line(task)[0] in removed else 2]


def shown(rate: float, interval: tuple[float, float]) -> str:
    return f"{100 * rate:.1f} [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]"


def share(count: int, total: int) -> str:
    return shown(count / total, wilson_interval(count / total, total))


def report_tries(batch: BatchFolder, tasks: dict[str, Task]) -> None:
    runs = [(tasks[each.instance_id], each.status, batch.attempt(each.instance_id, 1)) for each in batch.outcomes()]
    endings = Counter(ending(*run) for run in runs)
    scores = [score_against(read_trajectory(run), fix_of(task), task.FAIL_TO_PASS).score for task, _, run in runs]
    for name in ENDINGS:
        print(f"  {name}: {share(endings[name], len(runs))} of {len(runs)}")
    print(f"  mean grounding score: {fmean(scores):.2f}")


def report_selection(models: list[Path], split: str, out: Path) -> None:
    """Probe all arms at once, so that each is compared with the first on the same pairs."""
    names = [f"--model={model}" for model in models]
    result = ctxagent("eval", "probe", practice(split, "--pairs"), "--limit", PAIRS, *names, "--out", out)
    for model, score in zip(models, result["models"], strict=True):
        for kind, group in {"all": score, **score["by_kind"]}.items():
            rate = group["accuracy"]
            print(f"Selection, {model.name}, {kind}: {shown(rate['value'], rate['interval'])} of {rate['pairs']}")
        if difference := score["versus_first"]:
            print(f"  over {models[0].name}: {shown(difference['value'], difference['interval'])}")


def main(out: Path, split: str, limit: int, arms: list[str]) -> None:
    trained(out, "warm")
    tasks = {task.instance_id: task for task in TaskSet(practice(split))}
    batches = {arm: first_tries(trained(out, arm), split, limit) for arm in arms}
    for arm, batch in batches.items():
        print(arm)
        report_tries(batch, tasks)
    for first, second in ((a, b) for number, a in enumerate(arms) for b in arms[number + 1 :]):
        found = compare(batches[first].outcomes(), batches[second].outcomes())
        print(f"Resolved, {second} over {first}: {shown(found['difference'], found['interval'])}")
    baseline_first = sorted(arms, key=lambda arm: arm != "grpo")
    report_selection([out / arm for arm in baseline_first], split, out / f"probe-{split}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    main(options.out.resolve(), options.split, options.limit, options.arms)
