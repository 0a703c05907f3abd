"""The pages that `view` serves, by their addresses."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from ctxagent.viewer.charts import stage_charts
from ctxagent.viewer.comparing import comparison_page
from ctxagent.viewer.loading.catalogue import Catalogue, Removed, UnknownKey
from ctxagent.viewer.loading.pairs import PairFilter
from ctxagent.viewer.pages import Navigation, render
from ctxagent.viewer.records import TABS, PatchView, RunRow
from ctxagent.viewer.reports import NIGHTS_IN_TREND, night_page, run_page

Query = dict[str, list[str]]


class Site:
    def __init__(self, catalogue: Catalogue, root: str) -> None:
        self._catalogue = catalogue
        self._root = root

    def page(self, parts: Sequence[str], query: Query) -> bytes | str | PatchView:
        """A page, the address to go to instead, or a patch to download. Raises UnknownKey if there is none."""
        catalogue, nav = self._catalogue, Navigation(self._root, parts[0] if parts else "")
        if len(parts) <= 1 and nav.tab != "compare":
            catalogue.scan()
        match parts:
            case []:
                return self._landing()
            case ["runs"]:
                return render("runs", nav, **_table(catalogue.runs()), unread=catalogue.unread())
            case ["runs", key]:
                if catalogue.stands_alone(key):  # It may have been revised since the last scan.
                    catalogue.scan()
                return run_page(catalogue.run(key), nav)
            case ["runs", key, name] if name.endswith(".diff"):
                # The name holds the digest, so this is the patch that the page showed, or none.
                if not (patch := catalogue.run(key).patch) or patch.name != name:
                    raise Removed(name)
                return patch
            case ["compare"] if len(keys := query.get("run", [])) == 2:
                return comparison_page(catalogue.run(keys[0]), catalogue.run(keys[1]), nav._replace(tab="runs"))
            case ["batches"]:
                return render("batches", nav, batches=[catalogue.batch(b.key) for b in catalogue.items("batches")])
            case ["batches", key]:
                batch = catalogue.batch(key)
                return render("batch", nav, batch=batch, **_table(batch.rows))
            case ["pairs" | "nightly" as tab]:
                items = catalogue.items("pairs" if tab == "pairs" else "nightly")
                return f"{self._root}{tab}/{items[0].key}/" if len(items) == 1 else render("items", nav, items=items)
            case ["pairs", key]:
                return self._pairs(key, query, nav)
            case ["training"]:
                return render("trainings", nav, runs=[catalogue.training(i.key) for i in catalogue.items("training")])
            case ["training", key]:
                return render("training", nav, run=(run := catalogue.training(key)), stages=stage_charts(run.steps))
            case ["nightly", key]:
                return render("nightly", nav, nightly=catalogue.nightly(key), nights_in_trend=NIGHTS_IN_TREND)
            case ["nightly", key, name]:
                nights = catalogue.nightly(key).nights
                if found := [night for night in nights if night.ended_at and name == f"night-{night.number}.html"]:
                    return night_page(found[0], nights, nav, partial(self._link_to_run, key))
        raise UnknownKey("/".join(parts))

    def notice(self, title: str, text: str) -> bytes:
        return render("notice", Navigation(self._root, ""), title=title, text=text)

    def _link_to_run(self, nightly: str, run: str) -> str | None:
        key = self._catalogue.run_of_night(nightly, run)
        return key and f"{self._root}runs/{key}/"

    def _landing(self) -> str:
        """Choose the first page. If only one thing was given, that is what the user came to see."""
        items = {kind: self._catalogue.items(kind) for kind in TABS}
        if len(items["runs"]) == len(items["batches"]) == 1:
            return f"{self._root}batches/{items['batches'][0].key}/"
        kind = next((kind for kind in TABS if items[kind]), TABS[0])
        keys = [each.key for each in (self._catalogue.runs() if kind == "runs" else items[kind])]
        return f"{self._root}{kind}/" + (f"{keys[0]}/" if len(keys) == 1 else "")

    def _pairs(self, key: str, query: Query, nav: Navigation) -> bytes:
        asked, *filters = (query.get(name, [""])[0] for name in ("page", *PairFilter._fields))
        page = int(asked) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 1
        view = self._catalogue.pairs(key, page, wanted := PairFilter(*filters))
        return render("pairs", nav, view=view, page=page, pages=view.pages, chosen=wanted._asdict())


def _table(rows: Sequence[RunRow]) -> dict[str, object]:
    """Give a table of runs its rows and `facets`, which count the runs that each value of a filter leaves."""
    names = ("status", "grade", "model", "repo", "batch", "harness")
    facets = {name: Counter(filter(None, (getattr(row, name) for row in rows))) for name in names}
    facets["refusal"] = Counter(code for row in rows for code in set(row.refusals))
    return {"rows": rows, "facets": facets}
