"""A state folder outlives the starter policy that it began with."""

from datetime import UTC, datetime

import pytest

from ctxagent.models.adapters import STARTER
from ctxagent.store.night import Night, save_night
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.night import open_night
from ctxagent.training.nightly.settings import load_settings
from support.nights import store, write_adapter

OLD_BASE = "an/earlier-base"


@pytest.fixture
def began_with_the_old_starter(tmp_path):
    """Stores that starter and two candidates, of which the second is carried on. Returns the next night."""

    def next_night(promotes):
        store(write_adapter(tmp_path / "v0", 0, OLD_BASE), "start", OLD_BASE, source="/old/ctxagent/models/starter")
        for number in (1, 2):
            store(write_adapter(tmp_path / f"v{number}", number, OLD_BASE), base=OLD_BASE, night=number)
        served = Registry().promote("v1", "night", None) if promotes else None
        times = dict.fromkeys(("started_at", "ended_at"), datetime.now(UTC))
        save_night(Night(number=2, **times, settings={}, repos=[], start=str(STARTER), served_after=served, carry="v2"))
        return open_night(load_settings("cpu", None, {"nightly": {"repos": [str(tmp_path)]}}), None)

    return next_night


def test_a_promoted_line_goes_on_from_its_own_copy(began_with_the_old_starter):
    night = began_with_the_old_starter(promotes=True)
    assert (night.start, night.incumbent, night.parent) == (str(Registry().folder("v0")), "v1", "v2")


def test_without_a_promotion_the_new_starter_takes_over(began_with_the_old_starter):
    night = began_with_the_old_starter(promotes=False)
    assert (night.start, night.incumbent, night.parent) == (str(STARTER), None, None)
