"""Two runs side by side: what tells them apart, and where their calls agree."""

from itertools import zip_longest

from ctxagent.viewer.decision import decide
from ctxagent.viewer.highlighting import aligned
from ctxagent.viewer.loading.scope import distinct_names
from ctxagent.viewer.pages import Navigation, render
from ctxagent.viewer.records import HunkView, RunView


def comparison_page(left: RunView, right: RunView, site: Navigation) -> bytes:
    """Render two runs side by side, lined up where both made the same call."""
    runs, calls = (left, right), (left.calls, right.calls)
    keys = [[ascii((call.tool, call.arguments)) for call in side] for side in calls]
    timeline = [
        (same, pair)
        for same, lefts, rights in aligned(*keys)
        for pair in zip_longest(calls[0][lefts], calls[1][rights])
    ]
    shared = set(map(_change, left.hunks)) & set(map(_change, right.hunks))
    hunks = [[(hunk, _change(hunk) in shared) for hunk in run.hunks] for run in runs]
    parts = {"names": _names(left, right), "settings": _differing_settings(left, right), "timeline": timeline}
    return render("compare", site, runs=runs, hunks=hunks, decisions=list(map(decide, runs)), **parts)


def _names(left: RunView, right: RunView) -> list[str]:
    names = [run.row.name for run in (left, right)]
    if names[0] == names[1] and left.path != right.path:
        return list(distinct_names([left.path, right.path]).values())
    return names


def _differing_settings(left: RunView, right: RunView) -> dict[str, tuple[str, str]]:
    """Another agent's log states no settings, which does not make them differ."""
    names = left.settings | right.settings if left.settings and right.settings else {}
    values = {name: (left.settings.get(name, "not set"), right.settings.get(name, "not set")) for name in names}
    return {name: pair for name, pair in values.items() if pair[0] != pair[1]}


def _change(hunk: HunkView) -> tuple[str, str]:
    return hunk.path, hunk.diff.partition("\n")[2]
