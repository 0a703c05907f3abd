"""Logs of runs in other agents' formats: real ones, which are not part of the project, and small made-up ones."""

import difflib
import json
import os
import re
from pathlib import Path

import pytest

REAL = Path(os.environ.get("TRAJECTORY_DATA", Path(__file__).parents[3] / "shared/data/trajectories"))
needs_real_runs = pytest.mark.skipif(not REAL.is_dir(), reason="TRAJECTORY_DATA names no folder of real runs")

CART = """\
class Cart:
    def total(self, prices, discount):
        subtotal = sum(prices[1:])
        shipping = 0 if subtotal < 50 else 5
        reduced = subtotal * discount
        return round(reduced + shipping)
"""
BUGS = {
    "first": ("sum(prices[1:])", "math.fsum(every_price)", "The cart total forgets the price of the very first item."),
    "shipping": ("subtotal < 50", "subtotal >= FREE_LIMIT", "The cart total charges shipping on large orders only."),
    "discount": ("subtotal * discount", "subtotal * (1 - discount)", "The cart total is the discount, not the rest."),
}


def diff_of(before, after, path="shop/cart.py"):
    lines = difflib.unified_diff(before.splitlines(True), after.splitlines(True), f"a/{path}", f"b/{path}")
    return f"diff --git a/{path} b/{path}\n" + re.sub(r"(?m)^@@.*", r"\g<0> class Cart:", "".join(lines))


def mini_log(bug, *, repo="acme__shop", extra=(), **fields):
    """A run of mini-swe-agent 1 that reads the code, sees the fault, does `extra`, fixes it and submits."""
    old, new, issue = BUGS[bug]
    patch = diff_of(CART, CART.replace(old, new))
    turns = [
        ("I will read the cart.", "cat shop/cart.py", CART),
        (f"Now I try `{bug}`.", f"python try_{bug}.py", f"{bug} case: wrong by {len(bug)}"),
        *extra,
        ("That is the cause.", f"sed -i 's/{old}/{new}/' shop/cart.py", ""),
        ("And again.", f"python try_{bug}.py", f"{bug} case: right"),
        ("Done.", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff", patch),
    ]
    messages = [
        {"role": "system", "content": "You are an agent."},
        {"role": "user", "content": f"<pr_description>\n{issue}\n</pr_description>\nInstructions."},
    ]
    for thought, command, output in turns:
        messages.append({"role": "assistant", "content": f"THOUGHT: {thought}\n\n```bash\n{command}\n```"})
        messages.append({"role": "user", "content": f"<returncode>0</returncode>\n<output>\n{output}\n</output>"})
    info = {"exit_status": "Submitted", "submission": patch}
    name = f"{repo}-{list(BUGS).index(bug) + 1}"
    return {"info": info, "messages": messages, "trajectory_format": "mini-swe-agent-1", "instance_id": name, **fields}


def save_logs(folder, logs):
    folder.mkdir(parents=True, exist_ok=True)
    for number, log in enumerate(logs):
        (folder / f"{number}.traj.json").write_text(json.dumps(log, indent=2))
    return folder
