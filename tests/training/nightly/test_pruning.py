"""The `keep_*` settings delete data, so each is tried through a whole night. It is skipped, and therefore quick."""

import asyncio
from datetime import UTC, datetime

import pytest

from ctxagent.common.events import ignore
from ctxagent.store import InputError
from ctxagent.store.night import Night, read_ledger, save_night
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.night import run_night
from ctxagent.training.nightly.settings import load_settings
from support.models import TINY_MODEL
from support.nights import store, write_adapter
from support.repos import make_repo, read_tree, write_files


@pytest.fixture
def night(tmp_path):
    """Runs a night with these `nightly` settings."""
    repo = make_repo(tmp_path / "prose", {"README.md": "Words.\n"})

    def night(**keep):
        nightly = {"repos": [str(repo)], **keep}
        sections = {"nightly": nightly, "model": {"name": TINY_MODEL}, "serve": {"retire_after": 0}}
        return asyncio.run(run_night(load_settings("smoke", None, sections), ignore))

    return night


def past_nights(count, **fields):
    now = datetime.now(UTC)
    for number in range(1, count + 1):
        save_night(
            Night(number=number, started_at=now, ended_at=now, settings={}, repos=[], start=TINY_MODEL, **fields)
        )
        folder = NightFolder(number)
        write_files(folder.root, {"work/training/train.log": "Step 1.", "data/pairs.jsonl": ""})
        folder.update_memo(seen=[f"run-{number}"])


def nights_with(part):
    return [night.number for night in read_ledger() if (NightFolder(night.number).root / part).exists()]


def versions(tmp_path, count):
    for number in range(count):
        store(write_adapter(tmp_path / str(number), number, TINY_MODEL), "trained" if number else "start", TINY_MODEL)


def versions_with_weights():
    registry = Registry()
    return [each.id for each in registry.versions() if any(registry.folder(each.id).glob("*.safetensors"))]


@pytest.mark.parametrize(
    ("keep", "with_work", "with_data"),
    [
        ({}, [31, 32], range(4, 33)),
        ({"keep_work": 1, "keep_data": 2}, [], [32]),
        ({"keep_work": 4, "keep_data": 1}, [30, 31, 32], []),
        ({"keep_work": 33, "keep_data": 1000}, range(1, 33), range(1, 33)),
    ],
)
def test_the_last_nights_keep_their_work_and_data_and_tonight_is_one_of_them(night, keep, with_work, with_data):
    past_nights(32)
    assert night(**keep).number == 33
    assert (nights_with("work"), nights_with("data")) == (list(with_work), list(with_data))


def test_the_ledger_the_memos_the_tasks_and_the_users_own_files_are_never_pruned(night, home, tmp_path):
    past_nights(2)
    write_files(home, {"runs/mine/patch.diff": "Mine.", "feedback/a.json": "{}", "nightly/tasks/test.jsonl": "{}"})
    outside = write_files(tmp_path / "outside", {"weights": "Mine too."})
    (NightFolder(1).work / "link").symlink_to(outside)
    before = read_tree(home)
    night(keep_work=1, keep_data=1, keep_policies=1)
    kept = {path: data for path, data in before.items() if not {"work", "data"} & set(path.split("/"))}
    assert {path: data for path, data in read_tree(home).items() if path in before} == kept
    assert read_tree(outside) == {"weights": b"Mine too."}


@pytest.mark.parametrize(
    ("keep", "kept"),
    [({}, [0, *range(3, 13)]), ({"keep_policies": 2}, [0, 11, 12]), ({"keep_policies": 99}, range(13))],
)
def test_the_last_policies_and_the_base_version_keep_their_weights(night, tmp_path, keep, kept):
    versions(tmp_path, 13)
    night(**keep)
    assert versions_with_weights() == [f"v{number}" for number in kept] and len(Registry().versions()) == 13


def test_the_served_policy_its_predecessor_and_the_one_being_trained_on_keep_their_weights(night, tmp_path):
    versions(tmp_path, 7)
    registry = Registry()
    for policy in ("v2", "v3"):
        registry.promote(policy, "promote", registry.promotions().current)
    past_nights(1, carry="v5", served_after=registry.promotions().current)
    assert night(keep_policies=1).parent == "v5"
    assert versions_with_weights() == ["v0", "v2", "v3", "v5", "v6"]
    assert registry.roll_back().policy == "v2"


@pytest.mark.parametrize("setting", ["keep_work", "keep_data", "keep_policies"])
@pytest.mark.parametrize("value", [0, -1])
def test_keeping_nothing_is_refused(night, setting, value):
    with pytest.raises(InputError, match=setting):
        night(**{setting: value})
