"""What the first release stored still opens, verifies and resumes. `README.md` describes the fixture."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ctxagent.evals.batch.attempt import Attempt
from ctxagent.store import load_config, read_trajectory
from ctxagent.store.night import read_ledger
from ctxagent.store.registry import Registry, file_digests
from ctxagent.store.task import Task
from ctxagent.training.nightly.collect import CollectResult, collect_runs
from ctxagent.training.nightly.host import trial_name
from ctxagent.training.nightly.mine import mine_pairs
from support.actions import bash, cite, edit, submit, view
from support.command import ctxagent
from support.nights import context_of, fixing_server, value_of
from support.pages import keys, served
from support.repos import git
from support.servers import ModelServer

HERE = Path(__file__).parent
OLD_ROOT, OLD_SERVER = Path("/tmp/ctxagent-released"), "http://127.0.0.1:18126/v1"


def digests_of_paths(folder, root):
    """The stored digests that cover a path, as today's code works them out for the files in `folder` at `root`.

    If today's code took them in another way, the old ones would not be found and replaced, and nothing would resume.
    """
    for file in ("tasks.jsonl", "home/nightly/tasks/dev-test.jsonl"):
        for line in (folder / file).read_text().splitlines():
            yield Attempt(Task.model_validate_json(line), 1).inputs
    for adapter in ("home/policies/v1", "home/nightly/nights/00002/work/candidate"):
        yield trial_name(root / adapter, file_digests(folder / adapter))


def replace_in_files(folder, replacements):
    for path in filter(Path.is_file, folder.rglob("*")):
        data = path.read_bytes()
        for old, new in replacements:
            data = data.replace(old.encode(), new.encode())
        path.write_bytes(data)


@pytest.fixture
def server():
    with fixing_server(base_fixes=True) as server:
        yield server


@pytest.fixture
def root(tmp_path, server, monkeypatch):
    """A copy of the fixture, as if it had been written in this test's folder and against this test's server."""
    root = shutil.copytree(HERE / "state", tmp_path / "released")
    replace_in_files(root, [(str(OLD_ROOT), str(root)), (OLD_SERVER, server.url)])
    old, new = digests_of_paths(HERE / "state", OLD_ROOT), digests_of_paths(root, root)
    replace_in_files(root, list(zip(old, new, strict=True)))
    for bundle in (HERE / "repos").iterdir():
        git(root, "clone", "--quiet", bundle, bundle.stem)
        git(root / bundle.stem, "remote", "remove", "origin")
    (cache := Path(os.environ["CTXAGENT_HOME"], "cache")).mkdir(exist_ok=True)
    (root / "home/cache").symlink_to(cache)  # Environments are slow to build.
    monkeypatch.setenv("CTXAGENT_HOME", str(root / "home"))
    return root


def printed(*arguments):
    done = ctxagent(*arguments, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_configuration_is_read(root, server):
    config = load_config()
    assert (config.model.base_url, config.model.retries, config.agent.max_steps) == (server.url, 2, 12)


def test_the_viewer_shows_everything(root):
    with served(root) as client:
        runs = client.get("runs/").text
        pages = [client.get(f"runs/{key}/") for key in keys("runs", runs)]
        pages += [client.get(f"batches/{key}/") for key in keys("batches", client.get("batches/").text)]
        pages.append(client.get("pairs/"))  # A list of one leads straight to it.
        pages.append(nightly := client.get("nightly/"))
        pages.append(client.get(f"{nightly.url}night-1.html"))
    assert len(pages) == 8 and all(page.status_code == 200 for page in pages)
    shown = [page.text.partition("<main")[2] for page in pages]
    assert not [page.url for page, text in zip(pages, shown, strict=True) if "damaged" in text or "altered" in text]
    for text in ("messages.py", "Attempt 2 of 2 won", "A tip of 1", "shop.twice", "Near miss", "v1 is now served"):
        assert any(text in page for page in shown), text


@pytest.mark.parametrize("run", ["proven", "best-of"])
def test_a_run_is_verified(root, run):
    assert printed("verify", root / "home/runs" / run, "--repo", root / "till")["status"] == "verified"


def test_the_proven_run_is_applied(root):
    run = root / "home/runs/proven"
    assert printed("apply", run) == {"status": "applied", "run": str(run), "repo": str(root / "till")}
    lines = (root / "till/bill.py").read_text().splitlines()
    assert (lines[1], lines[299]) == ("    net = sum(prices)", "    return amount + FEE_1")
    assert (root / "till/messages.py").exists() and not (root / "till/wording.py").exists()


def test_the_unfinished_run_is_resumed_and_then_verified(root):
    run = root / "home/runs/unfinished"
    with ModelServer(
        [bash("python -S -c 'from bill import total; assert total([1], 0, 1) == 1'"), submit("o3")]
    ) as model:
        assert printed("solve", "--resume", run, "--base-url", model.url)["status"] == "proven"
    assert len(read_trajectory(run).steps) == 4 and "+    return gross + tip" in (run / "patch.diff").read_text()
    assert printed("verify", run, "--repo", root / "till")["status"] == "verified"


def test_the_batch_is_resumed_without_asking_again_for_what_it_has(root, server):
    options = ["--tasks", root / "tasks.jsonl", "--model", "base", "--max-steps", 2, "--out", root / "batch"]
    assert printed("eval", "swebench", *options)["resolve_rate"] == 1
    assert ["test_add.py" in str(request["messages"][:2]) for request in server.completions] == [True, True]


def test_the_pairs_are_read(root):
    assert printed("pairs", "audit", root / "pairs.jsonl")["pairs"] == 2


def test_the_policies_are_listed_exported_rolled_back_and_pruned(root, server):
    listed = printed("policy", "list")
    assert [(each["id"], each["state"]) for each in listed["policies"]] == [("v0", "predecessor"), ("v1", "served")]
    assert printed("policy", "show")["scores"]["held_out"]["value"] == 1
    printed("policy", "export", "--out", root / "exported")
    assert value_of(root / "exported") == 1
    back = printed("policy", "rollback")
    assert back["served"] == "v0" and value_of(server.adapters[back["name"]]) == 0

    registry = Registry()
    registry.add(root / "bad", registry.lineage("v1"))
    assert registry.prune(1, set(), retire_after=-60) == ["v1"]
    assert [path.parent.name for path in registry.root.rglob("*.safetensors") if "v1" in path.parts[-2:]] == []


def test_the_night_that_was_killed_is_finished(root, server):
    first, cut_off = read_ledger()
    options = ["--preset", "smoke", "--config", root / "night.toml", "--model", "base", "--base-url", server.url]
    # That release's values of the `smoke` preset, as the changelog says to give them.
    earlier = "model.max_reply_tokens=64 agent.max_steps=2 gate.max_steps=2 rollouts.group=2"
    options += [f"--set={setting}" for setting in (*earlier.split(), "rollouts.grounding_weight=0")]
    night = printed("nightly", *options, "--candidate", root / "bad")
    assert (night["number"], night["decision"], night["candidate"], night["notes"]) == (2, "rejected", "v2", [])
    assert night["comparisons"]["held_out"]["difference"] == -1
    assert read_ledger()[0] == first and read_ledger()[1].started_at == cut_off.started_at
    # The incumbent's attempts from before the kill were made by another release's agent, so both sides start anew.
    assert len({each["model"] for each in server.completions if not each.get("logprobs")}) == 2


def test_a_later_night_passes_over_an_earlier_ones_runs_and_pairs_them_with_a_new_one(root):
    fix = edit("bill.py", "prices) - 1", "prices)", cite("o1", "net = sum(prices) - 1"))
    script = [view("bill.py", 1, 7), fix]  # Each run of a pair must show a line of its own.
    with ModelServer(script) as model:
        issue = "The total of the bill comes out wrong: it is one less than the prices."
        ctxagent("solve", root / "till", issue, "--base-url", model.url, "--max-steps", 2)
    context = context_of(3, root / "till")
    assert collect_runs(context) == CollectResult(real_runs=1)
    assert mine_pairs(context).mined_pairs == 2
