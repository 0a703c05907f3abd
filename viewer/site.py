"""The pages that `view` serves, by their addresses."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ctxagent.viewer.charts import stage_charts
from ctxagent.viewer.pages import render
from ctxagent.viewer.records import Library, RunRow, Tab, UnknownKey
from ctxagent.viewer.reports import NIGHTS_IN_TREND, comparison_page, night_page, run_page

_TABS: tuple[Tab, ...] = ("runs", "batches", "pairs", "training", "nightly")

Query = dict[str, list[str]]


class Navigation(NamedTuple):
    """What a page knows of the site: where its addresses start, and which tab it is under."""

    root: str
    tab: str
    tabs: tuple[Tab, ...] = _TABS


class Site:
    def __init__(self, library: Library, root: str) -> None:
        self._library = library
        self._root = root

    def page(self, parts: Sequence[str], query: Query) -> bytes | str:
        """A page, or the address to go to instead. Raises UnknownKey if there is neither."""
        library, place = self._library, Navigation(self._root, parts[0] if parts else "")
        if len(parts) <= 1 and place.tab != "compare":
            library.scan()
        match parts:
            case []:
                return self._landing()
            case ["runs"]:
                return render("runs", place, **_table(library.runs()), unread=library.unread())
            case ["runs", key]:
                return run_page(library.run(key), place)
            case ["compare"] if len(keys := query.get("run", [])) == 2:
                return comparison_page(library.run(keys[0]), library.run(keys[1]), place._replace(tab="runs"))
            case ["batches"]:
                return render("batches", place, batches=[library.batch(each.key) for each in library.items("batches")])
            case ["batches", key]:
                batch = library.batch(key)
                return render("batch", place, batch=batch, **_table(batch.rows))
            case ["pairs" | "nightly" as tab]:
                items = library.items("pairs" if tab == "pairs" else "nightly")
                return f"{self._root}{tab}/{items[0].key}/" if len(items) == 1 else render("items", place, items=items)
            case ["pairs", key]:
                return self._pairs(key, query, place)
            case ["training"]:
                return render("trainings", place, runs=[library.training(i.key) for i in library.items("training")])
            case ["training", key]:
                return render("training", place, run=(run := library.training(key)), stages=stage_charts(run.steps))
            case ["nightly", key]:
                return render("nightly", place, nightly=library.nightly(key), nights_in_trend=NIGHTS_IN_TREND)
            case ["nightly", key, name]:
                nights = library.nightly(key).nights
                if found := [night for night in nights if night.ended_at and name == f"night-{night.number}.html"]:
                    return night_page(found[0], nights, place)
        raise UnknownKey("/".join(parts))

    def notice(self, title: str, text: str) -> bytes:
        return render("notice", Navigation(self._root, ""), title=title, text=text)

    def _landing(self) -> str:
        """If one thing was given, that is what the user came to see."""
        items = {kind: self._library.items(kind) for kind in _TABS}
        if len(items["runs"]) == len(items["batches"]) == 1:
            return f"{self._root}batches/{items['batches'][0].key}/"
        kind = next((kind for kind in _TABS if items[kind]), _TABS[0])
        keys = [each.key for each in (self._library.runs() if kind == "runs" else items[kind])]
        return f"{self._root}{kind}/" + (f"{keys[0]}/" if len(keys) == 1 else "")

    def _pairs(self, key: str, query: Query, place: Navigation) -> bytes:
        kind, split, asked = (query.get(name, [""])[0] for name in ("kind", "split", "page"))
        page = int(asked) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 1
        view = self._library.pairs(key, page, kind, split)
        return render("pairs", place, view=view, page=page, pages=view.pages, chosen={"kind": kind, "split": split})


def _table(rows: Sequence[RunRow]) -> dict[str, object]:
    """`facets` counts the runs that each value of each filter would leave."""
    names = ("status", "grade", "model", "repo", "batch", "harness")
    facets = {name: Counter(filter(None, (getattr(row, name) for row in rows))) for name in names}
    facets["refusal"] = Counter(code for row in rows for code in set(row.refusals))
    return {"rows": rows, "facets": facets}
