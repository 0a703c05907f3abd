"""The morning report: one page for each night."""

from collections.abc import Sequence
from pathlib import Path

from ctxagent.store.home import write_atomically
from ctxagent.store.night import Night, nightly_root
from ctxagent.store.policy import Measure
from ctxagent.viewer.pages import render

MEASURES: dict[Measure, str] = {
    "held_out": "Held-out tasks",
    "general": "General tasks",
    "since_start": "General tasks, against the start",
    "grounding": "Grounding",
    "probe": "Selection probe",
}
NIGHTS_IN_TREND = 30


def headline(night: Night) -> str:
    if night.decision == "promoted" and night.served_after:
        return f"{night.candidate} is now served."
    if night.decision == "promoted":
        return f"{night.candidate} passed the gate. `ctxagent policy list` shows what is served."
    return f"{night.served_after.policy} is still served." if night.served_after else "The served policy is unchanged."


def night_page(night: Night, ledger: Sequence[Night], site: object = None) -> bytes:
    nights = [each for each in ledger if each.number <= night.number][-NIGHTS_IN_TREND:]
    return render("night", site, night=night, nights=nights, headline=headline(night), measures=MEASURES)


def write_reports(ledger: Sequence[Night]) -> Path:
    """Writes those that are missing, and `latest.html`, which alone can show an unfinished night. Returns the last."""
    folder = nightly_root() / "reports"
    folder.mkdir(exist_ok=True)
    for night in (each for each in ledger if each.ended_at):
        if not (path := folder / f"night-{night.number}.html").exists():
            write_atomically(path, night_page(night, ledger))
    last = ledger[-1]
    write_atomically(latest := folder / "latest.html", night_page(last, ledger))
    return folder / f"night-{last.number}.html" if last.ended_at else latest
