"""The page of one run, which `report` writes and `view` serves, and that of two side by side."""

from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from ctxagent.store.errors import InputError
from ctxagent.store.home import replacing
from ctxagent.store.run_view import Evidence, Hunk, RunView
from ctxagent.viewer.differences import aligned
from ctxagent.viewer.pages import render


def run_page(run: RunView, site: object = None) -> bytes:
    lists = [hunk.evidence for hunk in run.hunks] + [call.evidence for call in run.calls]
    cited: defaultdict[str, list[Evidence]] = defaultdict(list)
    for each in {each.number: each for evidence in lists for each in evidence}.values():
        cited[each.source].append(each)
    return render("run", site, run=run, cited=cited)


def comparison_page(left: RunView, right: RunView, site: object) -> bytes:
    """Calls are lined up where both runs made the same one."""
    calls = left.calls, right.calls
    keys = [[ascii((call.tool, call.arguments)) for call in side] for side in calls]
    timeline = [
        (same, pair)
        for same, lefts, rights in aligned(*keys)
        for pair in zip_longest(calls[0][lefts], calls[1][rights])
    ]
    shared = set(map(_change, left.hunks)) & set(map(_change, right.hunks))
    hunks = [[(hunk, _change(hunk) in shared) for hunk in run.hunks] for run in (left, right)]
    return render("compare", site, runs=(left, right), hunks=hunks, timeline=timeline)


def write_report(run: RunView, out: Path) -> None:
    """The suffix is checked so that a slip cannot overwrite the run's own files."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out {out} is no HTML file's name. Give one that ends in .html, such as report.html.")
    with replacing(out) as file:
        file.write(run_page(run).decode())


def _change(hunk: Hunk) -> tuple[str, str]:
    return hunk.path, hunk.diff.partition("\n")[2]
