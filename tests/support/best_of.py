"""A scripted model whose attempts differ. With `model.seed = 0`, a request's seed is its attempt's place."""

import itertools

from support.actions import BUG, bash, edit, submit, view

WEAK = "python -S -c 'from calc import add; assert add(2, 3) == 5'"
STRONG = "python -S -c 'from calc import add; assert add(2, 3) == 5 and add(1, 1) == 2'"


def attempt(body, proof=WEAK, before=()):
    """`add` gets `body` as its return value. The calls `before` the proof may write tests."""
    calls = [view(), edit("calc.py", "a - b", body, BUG), *before, bash(proof)]
    return [*calls, submit(f"o{len(calls)}")]


def judge_scoring(scores):
    """A judge's script: the score of the first of these texts that the patch holds."""

    def answer(request):
        patch = request["messages"][-1]["content"].rpartition("The patch:")[2]
        return next(
            f"It returns {text}. @everyone\n[Score: {score}]" for text, score in scores.items() if text in patch
        )

    return itertools.repeat(answer)


def by_attempt(*scripts):
    def answer(request):
        script = scripts[request["seed"]]
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        item = script[turn] if turn < len(script) else submit()
        return item(request) if callable(item) else item

    return itertools.repeat(answer)
