import json
import re
from itertools import chain

import pytest

from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.probe.question import ask
from ctxagent.store.pair import Pair, Provenance
from ctxagent.training.pairs.audit import audit_pairs
from ctxagent.training.pairs.runs.matching import MiningSettings
from ctxagent.training.pairs.runs.mine import Miner
from ctxagent.training.pairs.tokens import token_counter
from support.actions import bash, cite, edit, submit, view
from support.command import ctxagent
from support.logs import BUGS, REAL, mini_log, needs_real_runs, save_logs
from support.models import TINY_MODEL
from support.repos import make_repo
from support.servers import ModelServer, by_turn
from support.tasks import save_rows


def mine(folder, logs, **settings):
    miner = Miner([str(save_logs(folder / "logs", logs))], MiningSettings(**settings))
    return list(chain.from_iterable(miner.mirrored_pairs())), miner.funnel


def with_patch(log, old, new):
    return json.loads(json.dumps(log).replace(old, new))


def test_each_couple_gives_two_mirrored_pairs(tmp_path):
    leak = [("Look.", "env", "GITHUB_TOKEN=ghp" + "_" + "a1" * 18)]
    pairs, _ = mine(tmp_path, [mini_log(bug, extra=leak) for bug in BUGS])
    assert len(pairs) == len({pair.id for pair in pairs}) == 6
    for one, other in zip(pairs[::2], pairs[1::2], strict=True):
        assert (one.supporting, one.near_miss) == (other.near_miss, other.supporting)
        assert {one.position, other.position} == {"A", "B"}
    for pair in pairs:
        bug = list(BUGS)[int(pair.supporting_from.task[-1]) - 1]
        old, new, issue = BUGS[bug]
        assert pair.query == issue and new in pair.answer and old in pair.supporting
        assert f"try_{bug}" in pair.supporting and f"try_{bug}" not in pair.near_miss
        assert not any(text in pair.supporting + pair.near_miss for text in (new, issue, "ghp_"))
    assert len({pair.split for pair in pairs}) == 1 and not any(pair.evaluation for pair in pairs)


def test_a_long_run_is_cut_to_its_partners_length(tmp_path):
    noise = [("", f"ls {n}", "\n".join(f"folder_{n}/file_{m}.txt" for m in range(50))) for n in range(20)]
    (pair, _), _ = mine(tmp_path, [mini_log("first", extra=noise), mini_log("shipping")])
    assert 0.85 < estimate_tokens(pair.supporting) / estimate_tokens(pair.near_miss) < 1.15


@pytest.mark.parametrize(
    ("other", "settings", "stage"),
    [
        (mini_log("first", instance_id="acme__shop-9"), {}, "same repository"),
        (mini_log("shipping", repo="acme__bank"), {}, "same repository"),
        (mini_log("shipping", base_commit="b" * 40), {"strict": True}, "same commit"),
        (with_patch(mini_log("shipping"), "cart.py", "till.py"), {}, "same file"),
        (with_patch(mini_log("shipping"), "class Cart", "class Till"), {}, "same function or class"),
        (with_patch(mini_log("shipping"), BUGS["shipping"][2], BUGS["first"][2]), {}, "different issues"),
        (with_patch(mini_log("shipping"), BUGS["shipping"][2], "Postage looks odd."), {}, "related issues"),
        (with_patch(mini_log("first", instance_id="acme__shop-9"), "the very", "the real"), {}, "different patches"),
        (mini_log("shipping"), {"resolved": True}, "resolved"),
        (mini_log("shipping"), {"max_tokens": 100}, "patches fit the budget"),
    ],
)
def test_the_funnel_names_the_filter_that_left_nothing(tmp_path, other, settings, stage):
    pairs, funnel = mine(tmp_path, [mini_log("first", base_commit="a" * 40), other], **settings)
    assert not pairs and f"`{stage}`" in funnel.why_empty()


def test_a_task_file_gives_commits_and_splits(tmp_path):
    splits = ["dev", "dev", "train"]
    rows = [
        {"instance_id": f"acme__shop-{number}", "base_commit": "a" * 40, "origin": {"split": split}}
        for number, split in enumerate(splits, 1)
    ]
    tasks = str(save_rows(tmp_path / "tasks.jsonl", rows))
    pairs, _ = mine(tmp_path, map(mini_log, BUGS), tasks=tasks, strict=True)
    assert sorted((p.supporting_from.task[-1], p.split) for p in pairs) == [("1", "dev"), ("2", "dev")]


def test_limits_on_pairs_and_partners(tmp_path):
    assert len(mine(tmp_path, map(mini_log, BUGS), count=5)[0]) == 4
    assert len(mine(tmp_path, map(mini_log, BUGS), per_run=1)[0]) == 2


@needs_real_runs
def test_real_runs_give_pairs_without_shortcuts():
    pairs = list(
        chain.from_iterable(Miner([str(REAL / "mini-swe-agent-v1")], MiningSettings(count=50)).mirrored_pairs())
    )
    audit = audit_pairs(pairs)
    assert audit.pairs == 50 and audit.passed and audit.evaluation == 50 and len(audit.splits) > 1
    assert all(estimate_tokens(ask(pair, "A").text) <= MiningSettings.max_tokens for pair in pairs)


@pytest.mark.parametrize(
    ("supporting", "fails"),
    [
        ("a b c d e f g h i j k l m n o p q r s t u v w x y z 0 1 2 3 4 5 6 7 8 9", {"length"}),
        ("total = math.fsum(prices)".ljust(60), {"leaked patch text"}),
        ("so the total forgets the first price of all".ljust(60), {"leaked issue text"}),
        ("<PATCH_MASKED>".ljust(60), {"masks"}),
        ("harmless".ljust(60), set()),
    ],
)
def test_the_audit_finds_each_planted_shortcut(supporting, fails):
    texts = {"query": "the total forgets the first price of all", "answer": "+total = math.fsum(prices)"}
    pairs = [Pair(**texts, supporting=supporting, near_miss=str(n).ljust(60), position="AB"[n % 2]) for n in range(10)]
    assert {each.name for each in audit_pairs(pairs).predictors if each.fails} == fails


def test_the_audit_finds_position_repeats_and_shared_tasks():
    pair = Pair(query="q", answer="a", supporting="x", near_miss="y", position="B", near_miss_from=Provenance(task="t"))
    audit = audit_pairs([pair, pair.model_copy(update={"split": "test"})])
    assert [(each.name, each.favours) for each in audit.predictors if each.fails] == [("position", "B")]
    assert (audit.duplicates, audit.in_several_splits) == (1, ["t"])


PRICE = """\
def price(count, each):
    total = count * each
    if count >= 10:
        total = total - 5
    return total + 2
"""
PRICE_TESTS = "from shop import price\n" + "".join(
    f"\n\ndef test_{count}():\n    assert price({count}, 3) == {total}\n"
    for count, total in ((2, 8), (10, 27), (12, 33))
)


def mend_price(request):
    shown = [re.sub(r"^\d+\t", "", line) for line in request["messages"][-1]["content"].split("\n")[1:]]
    wrong = [(line, right) for line, right in zip(shown, PRICE.split("\n"), strict=False) if line != right]
    return edit("shop.py", *wrong[0], cite("o1", wrong[0][0].strip())) if len(wrong) == 1 else submit()


@pytest.mark.full
def test_our_own_runs_on_made_tasks_give_pairs_for_a_tiny_model(tmp_path):
    repo = make_repo(tmp_path / "shop", {"shop.py": PRICE, "test_shop.py": PRICE_TESTS})
    tasks = tmp_path / "tasks.jsonl"
    assert ctxagent("tasks", "make", repo, "--out", tasks, "--count", 5, "--kind", "procedural").returncode == 0
    script = by_turn([view("shop.py"), None, bash("python -m pytest -q"), submit("o3")])
    with ModelServer(lambda request, turn=turn: turn(request) or mend_price(request) for turn in script) as model:
        ctxagent("eval", "swebench", "--tasks", tasks, "--out", tmp_path / "runs", "--base-url", model.url)
    settings = MiningSettings(max_tokens=240, tokenizer=TINY_MODEL, tasks=str(tasks), strict=True, resolved=True)
    miner = Miner([str(tmp_path / "runs")], settings)
    pairs, count = list(chain.from_iterable(miner.mirrored_pairs())), token_counter(TINY_MODEL)
    made = {task["instance_id"]: task for task in map(json.loads, tasks.read_text().splitlines())}
    assert len(pairs) >= 4 and not miner.skipped and audit_pairs(pairs).passed, miner.funnel.rows()
    for pair in pairs:
        task = made[pair.supporting_from.task]
        faulty, mended = (re.search(rf"\n{mark} +(.+)", task["patch"])[1] for mark in ("-", r"\+"))
        right, wrong = (
            {line.partition("\t")[2].strip() for line in c.split("\n")} for c in (pair.supporting, pair.near_miss)
        )
        assert faulty in right - wrong and mended in pair.answer and mended not in right | wrong
        assert count(ask(pair, "A").text) <= 240 and pair.split == task["origin"]["split"] and not pair.evaluation
