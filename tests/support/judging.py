"""Scripted judges, items for them, and the judge's commands in this process."""

import asyncio
import itertools
import json
import re

from typer.testing import CliRunner

from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.passages import whole
from ctxagent.cli.app import build_app
from ctxagent.common.events import ignore
from ctxagent.store import load_config
from support.logs import BUGS, CART, diff_of, mini_log, save_logs
from support.models import random_model
from support.servers import ModelServer


def message_of(body):
    return body["messages"][0]["content"]


def answers_in(message):
    return dict(re.findall(r"\[Answer ?([A-D]?)\]\n(.*?)\n\[End of Answer", message, re.DOTALL))


def by_quality(message):
    """A perfect judge of answers that hold `quality N`."""
    marks = {letter: int(re.search(r"quality (\d+)", text)[1]) for letter, text in answers_in(message).items()}
    if "" in marks:
        return f"[Analysis]\nIt is of quality {marks['']}.\n[Score: {marks['']}]"
    order = sorted(marks, key=lambda letter: -marks[letter])
    return f"[Analysis]\nI compared them.\n[[{'>'.join(order) if '[Ranking]' in message else order[0]}]]"


def by_place(message):
    return f"[[{'>'.join(answers_in(message))}]]"


def judge_server(reply=by_quality, **options):
    """`reply` is a function of the message."""
    return ModelServer(itertools.repeat(lambda body: reply(message_of(body))), **options)


def judged(answers, task="Which is right?", policy=None, **sections):
    async def ask():
        async with open_judge(load_config(overrides=sections), ignore, policy) as judge:
            return await judge.answers(
                whole(task), [whole(each) if isinstance(each, str) else each for each in answers]
            )

    return asyncio.run(ask())


def official_row(*qualities, length="4k", ranking=False, **fields):
    """With the columns that LongRM's evaluator reads."""
    answers = [f"An answer of quality {quality}." for quality in qualities]
    kind = {"tasktype": "BestOfN", "subtype": len(answers), "candidates": answers, "chosen": None}
    pair = {"tasktype": "PairWise", "subtype": "same", "chosen": answers[0], "rejected": answers[-1]}
    prompt = [{"role": "system", "content": "Read this."}, {"role": "user", "content": f"Why {length} {qualities}?"}]
    return {
        "prompt_template": prompt,
        "source": "x",
        "ctx_length_for_length": length,
        **(kind if ranking else pair),
    } | fields


def graded_runs(folder, repo="acme__shop", count=12):
    """Of each task, a run that resolved it and one that did not. Each reads a file of its own, so they can pad."""
    logs = []
    for number, resolved in itertools.product(range(count), (True, False)):
        bug, notes = list(BUGS)[number % 3], f"notes {number} {resolved}\n" * 20
        extra = [("I look further.", f"cat notes{number}.txt", notes)]
        log = mini_log(bug, repo=repo, extra=extra, resolved=resolved, instance_id=f"{repo}-{number}")
        new = f"{BUGS[bug][1]}  # task {number}, quality {9 if resolved else 1}"
        log["info"]["submission"] = diff_of(CART, CART.replace(BUGS[bug][0], new))
        logs.append(log)
    return save_logs(folder, logs)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(*arguments, code=0, as_json=True):
    words = [*map(str, arguments), *["--json"] * as_json]
    done = CliRunner().invoke(build_app(), words, catch_exceptions=False)
    assert done.exit_code == code, done.output
    return json.loads(done.stdout) if as_json else done.stdout


def random_scalar_model(folder, **settings):
    import transformers

    source = random_model(folder / "base", **settings)
    transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
