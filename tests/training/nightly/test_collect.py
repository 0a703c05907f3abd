"""From `solve` and `feedback`, on this machine or another, to pairs and runs to imitate."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest

from ctxagent.agent import revise, solve
from ctxagent.agent.delivery.sharing import give_feedback
from ctxagent.store import load_config, read_trajectory
from ctxagent.store.config import ShareConfig
from ctxagent.store.night import Night
from ctxagent.store.shared import open_place
from ctxagent.training.data.sft_examples import is_well_cited
from ctxagent.training.nightly import collect, mine
from ctxagent.training.nightly.settings import load_settings
from ctxagent.training.nightly.train import choose_runs_to_imitate
from ctxagent.training.pairs.runs.mine import Miner
from support.actions import bash, cite, edit, submit, view
from support.command import ctxagent
from support.nights import context_of, store, write_adapter
from support.repos import make_repo
from support.servers import ModelServer

TOKEN = "ghp_" + "a1" * 18
SOURCE = f"""\
KEY = "{TOKEN}"
RATE = 1


def total(prices, tax, tip):
    net = sum(prices) - 1
    gross = net - tax
    return gross - tip


def twice(number):
    return number + 2
"""
FIXES = {
    "net": ("net = sum(prices) - 1", "net = sum(prices)"),
    "gross": ("gross = net - tax", "gross = net + tax"),
    "tip": ("return gross - tip", "return gross + tip"),
    "twice": ("return number + 2", "return number * 2"),
}


@pytest.fixture
def shop(tmp_path):
    return make_repo(tmp_path / "shop", {"bill.py": SOURCE})


def solved(repo, fix, out=None, **sections):
    old, new = FIXES[fix]
    script = [view("bill.py"), bash(f"echo looking at {fix}"), edit("bill.py", old, new, cite("o1", old)), submit("o2")]
    with ModelServer(script) as server:
        config = load_config(overrides={"model": {"base_url": server.url}, "agent": {"max_steps": 3}, **sections})
        return solve(repo, f"The total of the bill comes out wrong, because of {fix}.", config=config, out=out).out


def night(number, repo, **sections):
    """Run the stages `collect` and `mine`."""
    notes = []
    context = context_of(number, repo, note=notes.append, **sections)
    record = collect.collect_runs(context).added_to(context.night)
    record = mine.mine_pairs(context).added_to(record)
    return SimpleNamespace(context=context, folder=context.folder, record=record, notes=notes)


def to_imitate(context):
    return asyncio.run(choose_runs_to_imitate(context))[0]


@pytest.mark.full
def test_an_accepted_round_is_imitated_and_rejects_the_round_that_it_changed(shop):
    first, (old, new) = solved(shop, "net"), FIXES["gross"]
    script = [view("bill.py"), edit("bill.py", old, new, cite("request", "The tax is added."))]
    with ModelServer(script) as server:
        config = load_config(overrides={"model": {"base_url": server.url}, "agent": {"max_steps": 2}})
        second = revise(first, "The tax is added.", config=config).out
    one = night(1, shop)
    assert (one.record.counts["real_runs"], collect.rejected_runs(one.folder)) == (2, set())

    miner = Miner([str(first), str(second)])
    assert len({entry.fix for entry in miner.index()}) == 1 and "later round" in miner.skipped[0].reason

    give_feedback(str(second), "accept", "", ShareConfig())
    (chosen,) = to_imitate(one.context)
    trajectory = read_trajectory(chosen.run)
    assert is_well_cited(trajectory) and "[request]\nThe tax is added." in trajectory.briefing.task_prompt
    assert collect.rejected_runs(one.folder) == {trajectory.start.revision.earlier[0].run}
    give_feedback(str(first), "accept", "", ShareConfig())
    assert collect.rejected_runs(one.folder) == set()


def test_a_night_takes_only_what_is_new_and_heeds_later_verdicts(shop, tmp_path, home, monkeypatch):
    first = solved(shop, "net", tmp_path / "elsewhere")
    solved(shop, "gross")
    solved(shop, "twice")
    solved(make_repo(tmp_path / "other", {"bill.py": SOURCE}), "tip")
    one = night(1, shop)
    left_out = {"runs_in_held_out_functions": 1, "runs_of_other_repos": 1}
    pairs = {"mined_pairs": 2, "evidence_pairs": 0, "near_neighbours": 4}
    assert one.record.counts == {"real_runs": 2, "rejected_runs": 0, **pairs, **left_out}
    assert not any(TOKEN in path.read_text() for path in (home / "nightly").rglob("*.json*"))

    solved(shop, "tip")
    assert ctxagent("feedback", "last", "accept").returncode == 0
    two = night(2, shop)
    assert two.record.counts == {"real_runs": 1, "rejected_runs": 0, **pairs, "mined_pairs": 4}
    assert (two.record.funnel[0].filter, two.record.funnel[0].kept) == ("read", 1)
    (chosen,) = to_imitate(two.context)
    assert "of tip" in read_trajectory(chosen.run).start.issue

    give_feedback(str(first), "reject", "", ShareConfig())
    three = night(3, shop)
    left = mine.read_mined_pairs(three.folder.earlier(), collect.rejected_runs(three.folder))
    assert sum(pair.kind == "trajectory" for pair in left) == 2
    assert to_imitate(three.context) == [chosen]  # Night two's candidate was not kept.
    assert to_imitate(context_of(3, shop, parent=store(write_adapter(tmp_path / "adapter"), night=2))) == []


def test_a_run_whose_patch_shows_a_secret_is_left_out(tmp_path):
    shop = make_repo(tmp_path / "shop", {"bill.py": SOURCE.replace("RATE = 1\n\n", "")})
    solved(shop, "net")
    tonight = night(1, shop)
    assert tonight.record.counts["real_runs"] == 0 and "bill.py" in tonight.notes[0]


@pytest.mark.parametrize(("held_out", "is_left_out"), [({"Order.ship"}, True), ({"Cart.ship"}, False)])
def test_a_hunk_that_names_only_its_class_is_left_out_if_a_held_out_task_lies_there(held_out, is_left_out):
    patch = "--- a/o.py\n+++ b/o.py\n@@ -9,1 +9,1 @@ class Order:\n-        return 1\n+        return 2\n"
    assert collect._touches_held_out(patch, held_out) == is_left_out


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_laptop_that_opts_in_sends_redacted_runs_and_verdicts(shop, tmp_path, home, monkeypatch, kind):
    (tmp_path / "share").mkdir()
    share = {"place": str(tmp_path / "share") if kind == "folder" else f"memory://{tmp_path.name}"}
    place = open_place(share["place"])
    with monkeypatch.context() as patch:
        (tmp_path / "laptop").mkdir()
        (tmp_path / "laptop/cache").symlink_to(home / "cache")
        patch.setenv("CTXAGENT_HOME", str(tmp_path / "laptop"))
        solved(shop, "gross")
        assert place.ids("runs") == []
        give_feedback(str(solved(shop, "net", share=share)), "accept", f"works with {TOKEN}", ShareConfig(**share))
    (name,) = place.ids("runs")
    assert TOKEN.encode() not in place.get("runs", name) + place.get("feedback", name)
    place.put("runs", "0" * 20, Night.model_construct(version=2))
    tonight = night(1, shop, share=share)
    assert collect.read_verdicts(tonight.folder) == {name: "accept"} and "cannot be read" in tonight.notes[0]
    assert collect.read_verdicts(night(2, shop, share={"place": "/not/mounted"}).folder) == {name: "accept"}
    (run,) = collect.kept_runs([tonight.folder])
    assert read_trajectory(run).steps[0].replies[0].shown_output.endswith("return number + 2")


def test_a_share_that_is_not_mounted_costs_no_run_and_no_night(shop, tmp_path):
    share = {"place": str(tmp_path / "unmounted")}
    done = ctxagent("feedback", solved(shop, "net", share=share), "accept", "--set", f"share.place={share['place']}")
    assert done.returncode == 3 and "kept on this machine" in done.stderr
    tonight = night(1, shop, share=share)
    assert list(collect.read_verdicts(tonight.folder).values()) == ["accept"] and "later night" in tonight.notes[0]


def test_the_judge_chooses_among_runs_without_a_verdict_and_may_be_down(shop):
    solved(shop, "net")
    solved(shop, "gross")
    give_feedback(str(solved(shop, "tip")), "reject", "", ShareConfig())
    scores = itertools.repeat(lambda body: f"[Analysis] Read.\n[Score: {9 if 'of gross' in str(body) else 3}]")
    with ModelServer(scores) as server:
        tonight = night(1, shop, judge={"base_url": server.url, "retries": 0})
        (chosen,) = to_imitate(tonight.context)
    assert "of gross" in read_trajectory(chosen.run).start.issue and len(server.completions) == 2
    assert to_imitate(tonight.context) == [] and "judge failed" in tonight.notes[-1]


def test_a_nights_model_is_never_shown_a_credential(shop):
    agent = load_settings("smoke", None, {"nightly": {"repos": [str(shop)]}}).recipe().for_rollouts(None).agent
    out = solved(shop, "net", agent={"redact": agent.redact, "max_steps": 3})
    shown = json.dumps([reply.text for step in read_trajectory(out).steps for reply in step.replies])
    assert "[redacted]" in shown and TOKEN not in shown
