"""The morning report's files."""

from datetime import UTC, datetime
from typing import get_args

from ctxagent.store.night import Night, read_ledger, save_night
from ctxagent.store.policy import Measure
from ctxagent.viewer.reports import MEASURES, write_reports


def test_every_measure_has_a_name():
    assert set(MEASURES) == set(get_args(Measure))


def test_a_failed_night_is_the_latest_page_until_it_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path))
    now = datetime.now(UTC)
    night = Night(number=1, started_at=now, settings={}, repos=["calc"], start="base", failures=["train: No room."])
    save_night(night)
    latest = write_reports(read_ledger())
    assert latest.name == "latest.html" and "Unfinished." in latest.read_text() and "No room." in latest.read_text()
    save_night(night.model_copy(update={"ended_at": now, "decision": "skipped"}))
    ended = write_reports(read_ledger())
    assert ended.name == "night-1.html" and "Skipped." in ended.read_text() and ended.read_text() == latest.read_text()
