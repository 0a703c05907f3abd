"""The pages that also stand alone as files: a run's report and the morning report of a night."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from ctxagent.common.errors import InputError
from ctxagent.common.files import replacing, write_atomically
from ctxagent.store.night import Night, nightly_root
from ctxagent.store.policy import Measure
from ctxagent.store.secrets import users_redactor
from ctxagent.store.trajectory_file import TRAJECTORY_NAME
from ctxagent.viewer.charts import stage_charts
from ctxagent.viewer.decision import decide
from ctxagent.viewer.loading.catalogue import single_run
from ctxagent.viewer.pages import Navigation, render
from ctxagent.viewer.records import Evidence, RunView


def run_page(run: RunView, site: Navigation | None = None) -> bytes:
    hunks = [*run.hunks, *(hunk for each in run.rounds for hunk in each.hunks or ())]
    calls = [*run.calls, *(call for each in run.rounds for call in each.calls)]
    lists = [hunk.evidence for hunk in hunks] + [call.evidence for call in calls]
    cited: defaultdict[str, list[Evidence]] = defaultdict(list)
    for each in {each.number: each for evidence in lists for each in evidence}.values():
        cited[each.source].append(each)
    return render("run", site, run=run, cited=cited, decision=decide(run))


def write_report(run: RunView, out: Path) -> None:
    """Write a run's page. The suffix is checked so that a slip cannot overwrite the run's own files."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out {out} is no HTML file's name. Give one that ends in .html, such as report.html.")
    with replacing(out) as file:
        file.write(run_page(run).decode())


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
        return f"{night.served_after.policy} is now served."
    if night.decision == "promoted":
        return "A version passed the promotion test. `ctxagent policy list` shows what is served."
    return f"{night.served_after.policy} is still served." if night.served_after else "The served policy is unchanged."


def night_page(
    night: Night,
    ledger: Sequence[Night],
    site: Navigation | None = None,
    link_to: Callable[[str], str | None] = lambda _: None,
) -> bytes:
    """Render a morning report. `link_to` gives the address of a run, from its folder's path in the nightly folder."""
    nights = [each for each in ledger if each.number <= night.number][-NIGHTS_IN_TREND:]
    parts = {"headline": headline(night), "training": list(stage_charts(night.curves)), "link_to": link_to}
    return render("night", site, night=night, nights=nights, measures=MEASURES, **parts)


def write_reports(ledger: Sequence[Night]) -> Path:
    """Write each finished night's page if it is missing, and `latest.html`. Return the last night's."""
    folder = nightly_root() / "reports"
    folder.mkdir(exist_ok=True)
    for night in (each for each in ledger if each.ended_at):
        if not (path := folder / f"night-{night.number}.html").exists():
            write_atomically(path, night_page(night, ledger, link_to=_written_report))
    last = ledger[-1]
    write_atomically(latest := folder / "latest.html", night_page(last, ledger, link_to=_written_report))
    return folder / f"night-{last.number}.html" if last.ended_at else latest


def _written_report(run: str) -> str | None:
    """Write a run's page into its folder, where it is pruned with the run, and give its address from `reports/`."""
    folder = nightly_root() / run
    if not (folder / TRAJECTORY_NAME).is_file():
        return None
    if not (page := folder / "report.html").exists():
        write_report(single_run(str(folder), users_redactor().values), page)
    return quote(f"../{run}/{page.name}")
