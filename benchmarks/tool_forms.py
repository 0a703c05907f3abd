"""A model's own tool calls beside the text form, on the same tasks. Run it again to resume.

    python benchmarks/tool_forms.py OUT [options of `ctxagent eval swebench`]

A turn is well formed if it holds a call, and each of its calls names a tool and has arguments that the tool takes.
"""

import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from scripted import CTXAGENT

from ctxagent.agent.tools.arguments import ToolError, parse_action
from ctxagent.store import read_trajectory
from ctxagent.store.trajectory import Turn

FORMS = ("text", "tools")


def is_well_formed(turn: Turn) -> bool:
    try:
        return bool([parse_action(call) for call in turn.calls])
    except ToolError:
        return False


def report(batch: Path) -> None:
    """Turns of one run are alike, so the interval is a bootstrap over runs."""
    runs = [read_trajectory(file).steps for file in sorted(batch.glob("attempts/*/*/trajectory.jsonl"))]
    counts = [(sum(is_well_formed(step.turn) for step in steps), len(steps)) for steps in runs if steps]
    chance = random.Random(0)
    draws = (chance.choices(counts, k=len(counts)) for _ in range(2000))
    shares = sorted(sum(good for good, _ in draw) / sum(turns for _, turns in draw) for draw in draws)
    good, turns = map(sum, zip(*counts, strict=True))
    cut = sum(step.turn.cut_short and not is_well_formed(step.turn) for steps in runs for step in steps)
    print(
        f"{batch.name}: {good} of {turns} turns in {len(counts)} runs are well formed, {good / turns:.0%} "
        f"[{shares[50]:.0%}, {shares[1949]:.0%}]. Of the others, {cut} ran into the limit on a reply's length."
    )


def evaluate(out: Path, options: Sequence[str]) -> None:
    subprocess.run([CTXAGENT, "eval", "swebench", "--out", out, *options], check=True)


def compare_forms(out: Path, options: Sequence[str]) -> None:
    for form in FORMS:
        evaluate(out / form, [*options, "--set", f"model.actions={form}"])
    for form in FORMS:
        report(out / form)
    subprocess.run([CTXAGENT, "eval", "compare", *(out / form for form in FORMS)], check=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    compare_forms(Path(sys.argv[1]), sys.argv[2:])
