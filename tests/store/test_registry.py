import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ctxagent.store import InputError
from ctxagent.store.policy import SERVED_NAME
from ctxagent.store.registry import DamagedPolicyError, OvertakenError, Registry
from support.nights import damage, store, write_adapter

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """A start, and three versions of which none is promoted."""
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    for number in range(4):
        store(write_adapter(tmp_path / str(number), number), "trained" if number else "start")
    return Registry()


def promote(registry, *policies):
    for policy in policies:
        registry.promote(policy, "promote", registry.promotions().current)


def test_a_version_is_a_copy_and_is_added_once(registry, tmp_path):
    assert store(tmp_path / "2") == "v2"
    before = (tmp_path / "2" / WEIGHTS).read_bytes()
    assert store(write_adapter(tmp_path / "2", 9)) == "v4"
    assert (registry.verified_folder("v2") / WEIGHTS).read_bytes() == before


def test_rollbacks_walk_back_to_the_start_under_ever_later_names(registry):
    promote(registry, "v1", "v3")
    assert [registry.roll_back().policy for _ in range(2)] == ["v1", "v0"]
    assert registry.roll_back() is None and registry.served() is None
    with pytest.raises(InputError, match="no promotion to roll back"):
        registry.roll_back()
    times = [SERVED_NAME.fullmatch(each.served_name)["time"] for each in registry.promotions().history]
    assert times == sorted(set(times))


def test_of_promotions_over_one_incumbent_only_one_holds(registry):
    def wins(policy):
        try:
            return bool(registry.promote(policy, "night", None))
        except OvertakenError:
            return False

    assert sum(ThreadPoolExecutor().map(wins, ["v1", "v2", "v3"])) == len(registry.promotions().history) == 1


def test_a_damaged_record_is_read_from_its_spare(registry):
    promote(registry, "v1", "v2")
    damage(registry.folder("v2") / "lineage.json", registry.root / "promotions.json")
    assert registry.served().policy == "v2"


@pytest.mark.parametrize("harm", [damage, Path.unlink], ids=["damaged", "missing"])
def test_a_version_whose_weights_differ_is_rolled_back_until_they_are_restored(registry, tmp_path, harm):
    promote(registry, "v1", "v2")
    assert len(list(registry.root.rglob(WEIGHTS))) == len(registry.versions())
    harm(registry.folder("v2") / WEIGHTS)
    assert (registry.served().policy, registry.served().cause) == ("v1", "damage")
    with pytest.raises(DamagedPolicyError, match="backup"):
        promote(registry, "v2")
    shutil.copy(tmp_path / "2" / WEIGHTS, registry.folder("v2"))
    promote(registry, "v2")
    assert registry.served().policy == "v2"


def test_pruning_spares_the_served_policy_its_predecessor_and_what_runs_may_use(registry, tmp_path):
    store(write_adapter(tmp_path / "4", 4))
    store(write_adapter(tmp_path / "5", 5))
    promote(registry, "v1", "v2", "v3")
    assert registry.prune(1, {"v4"}, retire_after=3600) == []
    assert registry.prune(1, set(), retire_after=-60) == ["v1", "v4"]
    assert [each.id for each in registry.versions()] == ["v0", "v1", "v2", "v3", "v4", "v5"]
    assert registry.roll_back().policy == "v2"
    with pytest.raises(DamagedPolicyError, match="pruned"):
        promote(registry, "v4")


@pytest.mark.parametrize("name", ["v9", "", "../v1", "spare"])
def test_an_unknown_policy_is_refused(registry, name):
    with pytest.raises(InputError, match="policy list"):
        registry.lineage(name)
