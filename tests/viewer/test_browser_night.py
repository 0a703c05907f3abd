"""A promoted night, in real Chromium."""

import asyncio

import pytest

from ctxagent.common.events import ignore
from ctxagent.store.night import read_ledger
from ctxagent.training.nightly.night import run_night
from ctxagent.training.nightly.settings import load_settings
from ctxagent.viewer.reports import write_reports
from support.nights import FUNCTIONS, fixing_server, repo_of, write_adapter
from support.pages import served, texts
from support.repos import make_repo
from support.tasks import FILES, save_rows, task

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The state folder of a real night, which promotes an adapter that the scripted server plays well."""
    folder = tmp_path_factory.mktemp("night")
    general = save_rows(folder / "general.jsonl", [task(make_repo(folder / "calc", FILES))])
    gate = {"alpha": 0.3, "nights": 1, "tasks": 2, "attempts": 2, "general": str(general)}
    options = {"nightly": {"repos": [str(repo_of(folder / "shop", FUNCTIONS))], "hours": 100}, "gate": gate}
    with pytest.MonkeyPatch.context() as patch, fixing_server() as server:
        patch.setenv("CTXAGENT_HOME", str(folder / "home"))
        settings = load_settings("smoke", None, options | {"model": {"name": "base", "base_url": server.url}})
        asyncio.run(run_night(settings, ignore, write_adapter(folder / "good")))
        write_reports(read_ledger())
    return folder / "home"


def test_a_promoted_night_leads_to_the_runs_that_won_it(page, stored):
    def follow_a_gain():
        assert page.text_content("h1") == "Promoted. v1 is now served."
        assert texts(page, "tr:has-text('Held-out tasks') td.good") == ["better"]
        assert "could have detected" not in page.content() and "gain of any size" not in page.content()
        page.click("tr:has-text('gained') a >> nth=1")
        page.wait_for_selector("#decision")
        assert "resolved" in texts(page, ".meta .badge") and texts(page, "#evidence mark.lit")

    with served(stored) as client:
        page.goto(f"{client.base_url}nightly/")
        assert "1 night, 1 promoted" in page.text_content("h1") and texts(page, "th:has(.good)") == ["v1 served"]
        page.click("a[href='night-1.html']")
        follow_a_gain()
    page.goto((stored / "nightly/reports/latest.html").as_uri())
    follow_a_gain()
