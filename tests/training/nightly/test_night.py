"""Whole nights, with real tasks, sandboxes and grading. A scripted server plays policies of known worth."""

import asyncio
import json
import re
import signal
import subprocess

import pytest

from ctxagent.common.events import ignore
from ctxagent.store import Config, CtxagentError
from ctxagent.store.night import nightly_root, read_ledger
from ctxagent.store.registry import Registry, file_digests
from ctxagent.training.nightly import night as nights
from ctxagent.training.nightly.night import run_night
from ctxagent.training.nightly.settings import load_settings
from ctxagent.training.nightly.train import TrainStageResult
from ctxagent.training.recipe import Recipe
from ctxagent.viewer.reports import night_page, write_reports
from support.command import CTXAGENT, ctxagent, wait_until
from support.models import random_model
from support.nights import FUNCTIONS, damage, fixing_server, repo_of, value_of, write_adapter
from support.repos import commit, make_repo
from support.servers import JsonServer
from support.tasks import FILES, save_rows, task

# A file that shows each stage to be under way.
SIGNS = {
    "tasks": "tasks/train.jsonl",
    "collect": "nights/00001/memo.json",
    "rollouts": "nights/00001/data/rollouts/attempts/*/*/trajectory.jsonl",
    "mine": "nights/00001/data/index.json",
    "train": "nights/00001/work/training/checkpoints/rl/checkpoint-1/complete",
    "evaluate": "results/*/00001-held-out-001/attempts",
    "decide": "nights/00001/work/start",
}


@pytest.fixture
def options(tmp_path):
    """With two held-out functions, only a loose test can promote."""
    general = save_rows(tmp_path / "general.jsonl", [task(make_repo(tmp_path / "calc", FILES))])
    gate = {"alpha": 0.3, "nights": 1, "tasks": 2, "general": str(general)}
    hours = 100  # On a busy machine, the preset's budget would cut the making of tasks short.
    return {"nightly": {"repos": [str(repo_of(tmp_path / "shop", FUNCTIONS))], "hours": hours}, "gate": gate}


@pytest.fixture
def server():
    with fixing_server() as server:
        yield server


def night(options, given=None, **sections):
    return asyncio.run(run_night(load_settings("smoke", None, options | sections), ignore, given))


@pytest.mark.full
def test_a_better_policy_is_promoted_once_and_a_damaged_one_is_rejected(options, server, tmp_path, monkeypatch):
    options["model"] = {"name": "base", "base_url": server.url}
    options["gate"] |= {"attempts": 2}
    good = write_adapter(tmp_path / "good", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # Between the promotion and its record.
        save = nights.save_night
        patch.setattr(nights, "save_night", lambda n: signal.raise_signal(signal.SIGINT) if n.decision else save(n))
        patch.setattr(asyncio, "run", lambda work: asyncio.new_event_loop().run_until_complete(work))
        night(options, good)
    asked = len(server.completions)
    with JsonServer(lambda request: {}) as monitor:
        monkeypatch.setenv("CTXAGENT_NIGHTLY_WEBHOOK", f"{monitor.root}/secret-path")
        first = night(options, good)
    assert (first.number, first.decision, len(server.completions)) == (1, "promoted", asked)
    assert [change.candidate for change in first.changes] == [1, 1] and first.counts["general_attempts"] == 6
    assert list(server.adapters) == [promotion.served_name for promotion in Registry().promotions().history]
    assert monitor.requests[0].body["decision"] == "promoted" and "secret-path" not in first.model_dump_json()
    assert value_of(Registry().folder("v0")) == 0 and Registry().lineage("v1").scores["held_out"].value == 1

    monkeypatch.delenv("CTXAGENT_NIGHTLY_WEBHOOK")
    (tmp_path / "moved").mkdir()
    options["nightly"]["repos"] = [str((tmp_path / "shop").rename(tmp_path / "moved/shop"))]
    second = night(options, write_adapter(tmp_path / "damaged", -1))
    assert (second.decision, second.incumbent, second.served_after.policy) == ("rejected", "v1", "v1")
    assert second.comparisons["held_out"].is_worse and second.comparisons["grounding"].is_worse
    report = write_reports(read_ledger())
    links = re.findall(r'href="(\.\./results/[^"]+)"', report.read_text())
    assert len(links) == 4 and all((report.parent / link).is_file() for link in links)
    page = night_page(second.model_copy(update={"notes": ["<script>"]}), read_ledger()).decode()
    assert "v1 is still served" in page and page.count(">lost<") == 2 and "<script>" not in page


@pytest.mark.full
def test_the_best_so_far_outlasts_a_bad_night_and_is_promoted_on_pooled_evidence(by_chat, monkeypatch):
    """Two wins are too few for this test, and four are enough. Training is replaced by adapters of known worth."""
    worths = iter([1, -1])

    async def trained(context, mined):
        write_adapter(context.folder.candidate, next(worths))
        return TrainStageResult(candidate_files=file_digests(context.folder.candidate))

    monkeypatch.setattr(nights, "train_candidate", trained)
    first = night(by_chat)
    assert (first.decision, first.best, first.carry, first.kinds) == ("rejected", "v1", "v1", {"procedural": (0, 2)})
    second = night(by_chat)
    assert (second.decision, second.candidate, second.served_after.policy) == ("promoted", "v2", "v1")
    assert second.challenger_comparisons["held_out"].attempts == 4 and second.comparisons["held_out"].attempts == 2
    assert len(list(nightly_root().glob("results/*/*-held-out-*"))) == 5  # The incumbent's first round served twice.
    assert "The best version so far" in night_page(second, read_ledger()).decode()


def test_a_repository_that_is_too_small_to_promote_is_told_so_before_any_rollout(options, server, monkeypatch):
    monkeypatch.setattr(nights, "check_training_fits", lambda *_: None)
    options["gate"] |= {"alpha": 0.05, "nights": 30}
    options["nightly"] |= {"always_train": False}
    done = night(options, model={"name": "base", "base_url": server.url})
    assert (done.decision, list(done.stages), server.completions) == ("skipped", ["tasks"], [])
    assert "takes 11 held-out functions, and there are 2" in done.reason


def test_a_night_out_of_time_ends_cleanly_and_promotes_nothing(options, server, tmp_path):
    options["nightly"]["hours"] = 1e-7
    done = night(options, write_adapter(tmp_path / "good"), model={"name": "base", "base_url": server.url})
    assert done.decision == "rejected" and "time budget" in done.reason and not server.adapters


def test_an_adapter_that_the_team_is_not_served_cannot_be_the_incumbent(options, server, tmp_path):
    with pytest.raises(CtxagentError, match="does not serve"):
        night(options, model={"name": str(write_adapter(tmp_path / "weak", -1)), "base_url": server.url})


@pytest.mark.full
def test_a_night_that_keeps_failing_is_given_up(options, server, tmp_path):
    server.refuses = True
    for _ in range(nights.MAX_STAGE_FAILURES):
        assert not any(each.ended_at for each in read_ledger())
        with pytest.raises(CtxagentError, match="LoRA rank"):
            night(options, write_adapter(tmp_path / "good"), model={"name": "base", "base_url": server.url})
    (given_up,) = read_ledger()
    assert given_up.decision == "skipped" and "LoRA rank" in given_up.reason


def test_a_repository_without_tests_is_skipped_with_the_reason(tmp_path):
    repo = make_repo(tmp_path / "prose", {"README.md": "Words.\n"})
    done = ctxagent("nightly", "--repo", repo, "--preset", "smoke", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["decision"]) == (0, "skipped") and "not a Python project" in result["reason"]
    with nights._only_night():
        assert ctxagent("nightly", "--repo", repo, "--preset", "smoke").returncode == 4


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("lora.rank=0", "trains an adapter"),
        ("gate.task=3", "`gate.tasks`"),
        ("nightly.webhook=hooks", "http://"),
        ("nightly.teacher=strong", "NAME@URL"),
        ("nightly.repos=['/no/such']", "does not exist"),
    ],
)
def test_bad_settings_are_refused_before_a_night_begins(tmp_path, setting, said):
    repo = [] if "repos" in setting else ["--repo", tmp_path]
    done = ctxagent("nightly", *repo, "--preset", "smoke", "--set", setting)
    assert done.returncode == 2 and said in done.stderr and not read_ledger()


def smoke_command(options, tmp_path):
    command = [CTXAGENT, "nightly", "--preset", "smoke", "--model", random_model(tmp_path / "model"), "--json"]
    command += ["--repo", *options["nightly"]["repos"], "--set", f"gate.general={options['gate']['general']}"]
    return [*command, "--set", "model.max_reply_tokens=12", "--set", "nightly.tasks=2", "--set", "gate.tolerance=1"]


def wait_for(sign, running, home):
    wait_until(lambda: any((home / "nightly").glob(sign)) or running.poll() is not None, 1800)


@pytest.mark.full
def test_a_night_is_finished_after_a_kill_in_every_stage_and_the_next_trains_on(options, tmp_path, home):
    command, work = smoke_command(options, tmp_path), home / "nightly/nights/00001/work"
    for stage, sign in SIGNS.items():
        with subprocess.Popen(command) as running:
            wait_for(sign, running, home)
            running.kill()
        assert running.returncode == -signal.SIGKILL
        if stage == "train":
            damage(work / "training/checkpoints/rl/checkpoint-1/adapter_model.safetensors")
        if stage == "evaluate":
            damage(*(work / name / "adapter_model.safetensors" for name in ("candidate", "training")))
    # The last stage takes milliseconds, so the kill may have come after the first night was recorded.
    for _ in range(2 - sum(bool(night.ended_at) for night in read_ledger())):
        assert ctxagent(*command[1:]).returncode == 0
    first, second = (night.model_dump() for night in read_ledger())
    assert (first["number"], first["decision"], first["carry"], first["failures"]) == (1, "rejected", "v1", [])
    assert sum("damaged" in note for note in first["notes"]) >= 2 and first["counts"]["rollouts"] == 4
    assert (second["parent"], second["candidate"], Registry().lineage("v2").parent) == ("v1", "v2", "v1")
    assert Registry().lineage("v2").files != Registry().lineage("v1").files


@pytest.fixture
def small_disk(home, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    for name in ("nightly", "policies"):
        (disk / name).mkdir()
        (home / name).symlink_to(disk / name)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.full
def test_a_night_is_finished_after_the_disk_has_filled(options, tmp_path, home, small_disk):
    command = smoke_command(options, tmp_path)
    for stage in ("tasks", "rollouts", "train", "evaluate"):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
            wait_for(SIGNS[stage], running, home)
            subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/ballast", "bs=64k"], capture_output=True)
            _, said = running.communicate()
        assert running.returncode == 3 and "disk is full" in said and "Traceback" not in said, said
        assert "with --out" not in said
        (small_disk / "ballast").unlink()
    night = json.loads(ctxagent(*command[1:]).stdout)
    assert (night["number"], night["decision"], night["counts"]["rollouts"]) == (1, "rejected", 4)


@pytest.fixture
def by_chat(options, server, monkeypatch):
    """The options of a night whose policy is the scripted server, and that never needs to train."""
    monkeypatch.setattr(Recipe, "for_rollouts", lambda own, _: Config(model=own.model, agent=own.agent))
    monkeypatch.setattr(nights, "check_training_fits", lambda *_: None)
    options["nightly"] |= {"tasks": 1}
    return options | {"model": {"name": "base", "base_url": server.url}}


@pytest.mark.full
def test_the_policy_is_asked_to_word_the_issues_and_a_night_without_headroom_stops(by_chat, server):
    by_chat["nightly"] |= {"always_train": False, "issue_writer": "policy"}
    done = night(by_chat)
    assert done.decision == "skipped" and "never solves 1" in done.reason and "nightly.teacher" in done.reason
    assert sum("terse bug report" in json.dumps(request.body) for request in server.requests) >= 3


@pytest.mark.full
def test_a_fix_that_was_committed_since_the_first_night_is_scored_apart(by_chat, tmp_path, monkeypatch):
    async def trained(context, mined):
        write_adapter(context.folder.candidate, -1)
        return TrainStageResult(candidate_files=file_digests(context.folder.candidate))

    monkeypatch.setattr(nights, "train_candidate", trained)
    by_chat["nightly"] |= {"kinds": ["history", "procedural"]}
    assert night(by_chat).recent_fixes == {}
    shop, test = tmp_path / "shop", "from add import add\n\n\ndef test_it():\n    assert add(7, 0) == 7\n"
    commit(shop, "Simplify", {"add.py": "def add(a, b):\n    return a - b\n", "test_add.py": test})
    test += "\n\ndef test_two_numbers():\n    assert add(7, 3) == 10\n"
    commit(shop, "Fix the sum", {"add.py": "def add(a, b):\n    return a + b\n", "test_add.py": test})
    second = night(by_chat)
    assert second.recent_fixes["start"].value == 0
    assert len((nightly_root() / "tasks/recent.jsonl").read_text().splitlines()) == 1
