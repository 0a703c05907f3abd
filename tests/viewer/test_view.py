"""What `view` serves, and to whom."""

import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
from datetime import UTC, datetime

import httpx
import pytest

from ctxagent.evals.statistics import wilson_interval
from ctxagent.store import InputError
from ctxagent.store.config import AgentConfig
from ctxagent.store.night import Night, save_night
from ctxagent.store.pair import ImagePair, Pair
from ctxagent.store.policy import Lineage
from ctxagent.store.registry import Registry
from ctxagent.store.training import StepMetrics, TrainingInfo, append_metrics
from ctxagent.viewer.charts import stage_charts
from ctxagent.viewer.loading.catalogue import Catalogue
from ctxagent.viewer.server import ViewerServer
from support.command import CTXAGENT
from support.logs import REAL, mini_log, needs_real_runs, save_logs
from support.pages import inside, keys, served, text_of
from support.pictures import scene
from support.repos import write_files
from support.stored_runs import PATCH, store_batch, store_run


@pytest.mark.parametrize("paths", [[], pytest.param(["last"], marks=pytest.mark.full)])
def test_the_command_serves_this_machines_runs_until_it_is_stopped(tmp_path, monkeypatch, paths):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    store_run(tmp_path / "home/runs/one", "Kept at home.")
    os.utime(tmp_path / "home/runs/one/trajectory.jsonl", (0, 0))
    (tmp_path / "home/runs/elsewhere").mkdir()
    (tmp_path / "home/runs/elsewhere/a").symlink_to(store_run(tmp_path / "out", "Kept elsewhere."))
    command = [CTXAGENT, "view", *paths, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            page = httpx.get(url, follow_redirects=True, trust_env=False, timeout=120).text
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "" and process.returncode == 0
    assert url.startswith("http://127.0.0.1:") and "Kept elsewhere." in inside("h1" if paths else "a", page)
    assert ("Kept at home." in page) == (not paths)


def test_only_a_loopback_name_with_the_key_is_answered(tmp_path):
    with served(store_run(tmp_path, "Private code.")) as client:
        key = client.base_url.path
        answer = client.get("", headers={"Host": "localhost:9000"})
        assert "Private code." in answer.text
        policy = answer.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy and "frame-ancestors 'none'" in policy
        refused = [client.get("", headers={"Host": host}) for host in ("example.test", "localhost.example.test")]
        refused += [client.get(client.base_url.copy_with(path=path)) for path in ("/", "/runs/", key[:-2] + "/runs/")]
        assert all(each.status_code == 403 and key[1:-1] not in each.text for each in refused)
        for path in ("runs/patch.diff", "runs/..%2Fpatch.diff", "batches/0", "compare/?run=1", "trajectory.jsonl"):
            assert client.get(path).status_code == 404


def test_a_port_in_use_and_a_missing_folder_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="another --port"):
        ViewerServer(Catalogue([tmp_path]), taken.getsockname()[1])
    with pytest.raises(InputError, match="no file or folder"):
        Catalogue([tmp_path / "typo"])


def test_nothing_outside_the_given_folders_is_served(tmp_path):
    outside = store_run(tmp_path / "outside", "Outside issue.", patch=PATCH.replace("a + b", "outside_code"))
    scene("red").save(outside / "a.png")
    given = store_run(tmp_path / "given/run").parent
    (given / "run/patch.diff").unlink()
    (given / "linked").mkdir()
    for link in ("run/patch.diff", "linked/trajectory.jsonl"):
        (given / link).symlink_to(outside / link.partition("/")[2])
    for link in ("folder", "run/earlier-1"):
        (given / link).symlink_to(outside)
    pair = ImagePair(query="q", answer="a", supporting="../outside/a.png", near_miss=str(outside / "a.png"))
    (given / "pairs.jsonl").write_text(pair.model_dump_json())
    with served(given) as client:
        listing = client.get("runs/").text
        (key,) = keys("runs", listing)
        pages = listing + client.get(f"runs/{key}/").text + client.get("pairs/").text
    assert "Outside issue" not in pages and "outside_code" not in pages and "base64," not in pages
    assert "lies outside the given folders" in pages


def test_damaged_and_unfinished_runs_are_listed_beside_the_rest(tmp_path):
    store_run(tmp_path / "good")
    store_run(tmp_path / "going", ended=False)
    newer = re.sub(r'"version":\d+', '"version":99', (tmp_path / "good/trajectory.jsonl").read_text())
    files = {"empty": "", "binary": b"\xff\0\n\1\n", "list": "[]\n[]\n", "newer": newer}
    write_files(tmp_path, {f"{name}/trajectory.jsonl": data for name, data in files.items()})
    write_files(store_run(tmp_path / "regraded"), {"outcome.json": "{", "best-of.json": "[]"})
    write_files(save_logs(tmp_path / "logs", [mini_log("first")]), {"cut.json": '{"messages": ['})
    with served(tmp_path) as client:
        listing = client.get("runs/").text
        states = sorted(re.findall(r'<tr data-item data-status="(\w*)"', listing))
        assert states == ["", *["damaged"] * 4, "unfinished", "unproven", "unproven"]
        assert "Upgrade ctxagent" in listing and "cut.json" in listing
        assert all(client.get(f"runs/{key}/").status_code == 200 for key in keys("runs", listing))
        store_run(tmp_path / "later")
        shutil.copytree(tmp_path / "good", tmp_path / "going", dirs_exist_ok=True)
        assert client.get("runs/").text.count('data-status="unproven"') == 4


def test_a_batch_shows_its_rate_and_two_of_its_runs_can_be_compared(tmp_path):
    batch = store_batch(tmp_path / "batch", 7)
    (batch / "attempts/task-006/1/outcome.json").write_text("{")
    (batch / "attempts/task-005/1/trajectory.jsonl").unlink()
    save_logs(batch / "attempts/task-005/1", [mini_log("first")])
    (batch / "attempts/task-005/1/0.traj.json").rename(batch / "attempts/task-005/1/mini.traj.json")
    with served(batch) as client:
        page = client.get("").text
        assert "33.3%" in page and "{:.1%} to {:.1%}".format(*wilson_interval(2 / 6, 6)) in page
        assert {"resolved (2)", "unresolved (4)", "stale (1)"} < set(inside("option", page))
        runs = keys("runs", page)
        assert "imported from mini-swe-agent-1" in client.get(f"runs/{runs[5]}/").text
        both = client.get("compare/", params={"run": [runs[1], runs[2]]}).text
        assert both.count(">in both<") == 2 and both.count('class="level same"') == 2
        assert both.count('class="level"') == 1 and "33.3%" in client.get("batches/").text


def test_pairs_have_their_difference_marked(tmp_path):
    same = "".join(f"line {number}\n" for number in range(20))
    texts = [(f"{same}limit = {number}", f"{same}limit = 99") for number in range(12)]
    pairs = [Pair(query="q", answer="a", supporting=left, near_miss=right) for left, right in texts]
    for colour in ("red", "blue"):
        scene(colour).save(tmp_path / f"{colour}.png")
    pairs.append(
        ImagePair(query="q", answer="a", supporting="red.png", near_miss="blue.png", region=(50, 75, 101, 126))
    )
    rows = [pair.model_dump_json() for pair in pairs]
    (tmp_path / "pairs.jsonl").write_bytes("\r\n".join(["\ufeff" + rows[0], "", "{", *rows[1:]]).encode())
    with served(tmp_path) as client:
        first = client.get("")
        assert inside("em", first.text)[:4] == ["0", "99", "1", "99"] and "14 lines that are the same" in first.text
        assert "line 3 is not a pair" in first.text and "Page 1 of 2" in first.text
        assert inside("em", client.get(first.url, params={"page": 2}).text) == ["10", "99", "11", "99"]
        images = client.get(first.url, params={"kind": "image"}).text
        assert images.count('class="edge" x="44" y="69" width="63" height="63"') == 2 and "<em>" not in images


def test_pairs_are_searched_over_all_their_pages(tmp_path):
    pairs = [Pair(query=f"Why {n}?", answer="a", supporting=f"x = {n}", near_miss=f"Café{n} = 0") for n in range(540)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(pair.model_dump_json() for pair in pairs))
    with served(tmp_path) as client:
        first = client.get("")
        assert "Page 1 of 54" in first.text and "page=54" in first.text
        found = client.get(first.url, params={"q": " WHY café531"}).text
        assert "1 couple<" in found and "Why 531?" in found
        many = client.get(first.url, params={"q": "café5"}).text
        assert "Page 1 of 6" in many and "q=caf%C3%A95&amp;page=2" in many
        nothing = client.get(first.url, params={"q": '"><b>'}).text
        assert "No pair matches." in nothing and '"><b>"' not in nothing


@pytest.mark.parametrize("is_named", [False, True])
def test_the_pairs_and_checks_of_a_state_folder_are_listed(tmp_path, monkeypatch, is_named):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path))
    pair = Pair(query="q", answer="a", supporting="1", near_miss="2").model_dump_json()
    night = "nightly/nights/00001"
    listed = ["mine.jsonl", "practice/60/pairs-train.jsonl", f"{night}/data/evidence-pairs.jsonl"]
    listed += [f"{night}/data/pairs.jsonl", f"{night}/work/training-pairs.jsonl"]
    write_files(tmp_path, dict.fromkeys([*listed, "cache/snapshots/a/pairs.jsonl", "sources/a/pairs.jsonl"], pair))
    write_files(tmp_path, {"practice/60/train.jsonl": '{"instance_id": "a"}', "nightly/ledger/00001.json": "{"})
    store_run(tmp_path / "checks/one", "A checked change.")
    with served(*[tmp_path] * is_named) as client:
        names = [name for name in inside("a", client.get("pairs/").text) if name.endswith(".jsonl")]
        assert sorted(name.removeprefix("nightly/") for name in names) == sorted(
            name.removeprefix("nightly/") for name in listed
        )
        runs = client.get("runs/").text
        assert "A checked change." in runs and "Not read as runs" not in runs


def test_what_was_deleted_is_said_to_be_removed(tmp_path):
    info = TrainingInfo(ctxagent="0.1.0", recipe={}, data="", counts={}).model_dump_json()
    pair = Pair(query="q", answer="a", supporting="1", near_miss="2").model_dump_json()
    given = write_files(tmp_path / "given", {"training/training.json": info, "a.jsonl": pair, "b.jsonl": pair})
    store_run(given / "run"), store_batch(given / "batch", 1), save_logs(given / "logs", [mini_log("first")])
    store_run(tmp_path / "emptied")
    with served(tmp_path) as client:
        kinds = ("runs", "batches", "pairs", "training")
        addresses = [f"{kind}/{key}/" for kind in kinds for key in keys(kind, client.get(f"{kind}/").text)]
        runs = keys("runs", client.get("runs/").text)
        addresses.append(f"compare/?run={runs[0]}&run={runs[1]}")
        assert [client.get(address).status_code for address in addresses] == [200] * 9
        shutil.rmtree(given)
        (tmp_path / "emptied/trajectory.jsonl").unlink()
        for _ in ("before a scan", "after one"):
            answers = [client.get(address) for address in reversed(addresses)]
            assert all(each.status_code == 404 and "has been removed" in each.text for each in answers)
            assert not keys("runs", client.get("runs/").text)


def test_two_runs_of_one_task_are_told_apart(tmp_path):
    on, off = (store_run(tmp_path / name / "out") for name in ("on", "off"))
    text = (off / "trajectory.jsonl").read_text().replace('"evidence":"enforce"', '"evidence":"off"')
    config = {"agent": {"max_steps": 7}, "model": {"extra": {"token": "ghp_" + "a1" * 18}}}
    (off / "trajectory.jsonl").write_text(text.replace('"config":{}', f'"config":{json.dumps(config)}'))
    with served(on, off) as client:
        listing = client.get("runs/").text
        assert "off/out · evidence: off" in listing
        page = client.get("compare/", params={"run": keys("runs", listing)[::-1]}).text
    assert inside("title", page) == ["off/out and on/out · ctxagent"] and page.count('class="quote">x = a - b<') == 2
    settings = text_of(page.partition('id="settings">')[2].partition("</tbody>")[0])
    default = AgentConfig().max_steps
    assert settings == f"agent.evidence off enforce agent.max_steps 7 {default} model.extra.token [redacted] not set"


def metrics(values, name="reward", stage="rl"):
    return [StepMetrics(stage=stage, step=n, steps=9, seconds=1, values={name: v}) for n, v in enumerate(values, 1)]


def test_a_training_run_has_curves_for_each_stage(tmp_path):
    info = TrainingInfo(ctxagent="0.1.0", recipe={"train": {"method": "contextrl"}}, data="", counts={})
    write_files(tmp_path, {"a/training.json": info.model_dump_json(), "b/training.json": "{"})
    for step in (*metrics([2, 1], "loss", "sft"), *metrics([0, 0.25, 0.75])):
        append_metrics(tmp_path / "a", step)
    store_batch(tmp_path / "a/rollouts/step-000000", 1)
    with served(tmp_path) as client:
        listing = client.get("").text
        assert ">unfinished<" in listing and ">damaged<" in listing and not keys("runs", client.get("runs/").text)
        page = client.get(f"training/{keys('training', listing)[0]}/").text
        assert inside("b", page) == ["Loss", "1", "Reward", "0.75"]
        assert len(keys("runs", client.get(f"batches/{keys('batches', page)[0]}/").text)) == 1


@pytest.mark.parametrize("values", [[0], [4e-4] * 3, [-5, math.nan, 1e12], [0] * 2000 + [9] + [0] * 2000])
def test_any_curve_stays_on_its_chart_and_keeps_its_spikes(values):
    ((_, (panel,), _),) = stage_charts(metrics(values))
    heights = [float(y) for y in re.findall(r" ([\d.]+)h0", panel.curves[0].dots)]
    assert all(8 <= height <= 143 for height in heights) and len(heights) <= 600
    assert len(set(heights)) == len(set(filter(math.isfinite, values)))


def test_the_nightly_history_links_each_ended_night(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    now, registry = datetime.now(UTC), Registry()
    night = Night(number=1, started_at=now, settings={}, repos=["calc"], start="base")
    save_night(night.model_copy(update={"ended_at": now, "decision": "skipped", "reason": "Nothing was new."}))
    save_night(night.model_copy(update={"number": 2}))
    write_files(tmp_path, {"home/nightly/ledger/00003.json": "{", "policy/adapter.txt": "weights"})
    registry.add(tmp_path / "policy", Lineage(kind="given", created_at=now, base="base"))
    registry.promote("v0", "promote", None)
    with served() as client:
        history = client.get("")
        assert ">unfinished<" in history.text and "00003.json is damaged" in history.text and ">served<" in history.text
        (link,) = re.findall(r'href="(night-\d+\.html)"', history.text)
        assert "Nothing was new." in client.get(history.url.join(link)).text


@pytest.mark.full
@needs_real_runs
def test_real_logs_of_every_format_open():
    with served(REAL) as client:
        listing = client.get("runs/").text
        by_agent = dict(zip(re.findall(r'data-harness="([^"]+)"', listing), keys("runs", listing), strict=True))
        assert {"atif", "mini-swe-agent-1", "openhands", "swe-agent", "swe-smith"} <= by_agent.keys()
        assert all('class="step"' in client.get(f"runs/{key}/").text for key in by_agent.values())
