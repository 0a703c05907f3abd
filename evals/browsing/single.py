"""The one run that `report` is asked for."""

from collections.abc import Sequence
from pathlib import Path

from ctxagent.agent.sharing import find_run
from ctxagent.evals.browsing.catalogue import Catalogue
from ctxagent.store.errors import InputError
from ctxagent.store.run_view import RunView


def single_run(given: str, secrets: Sequence[str] = ()) -> RunView:
    """`given` is a run's folder or file, its name in the state folder, or `last`."""
    path = Path(given).expanduser()
    catalogue = Catalogue([path if path.is_file() else find_run(given)], secrets)
    catalogue.scan()
    rows = catalogue.runs()
    if len(rows) > 1:
        raise InputError(f"{given} holds {len(rows):,} runs. Give one of them, or browse all: `ctxagent view {given}`.")
    if not rows:
        reasons = [f": {reason.rstrip('.')}" for _, reason in catalogue.unread() if path.is_file()]
        raise InputError(f"{given} holds no run{''.join(reasons[:1])}. Give the folder that `ctxagent solve` printed.")
    run = catalogue.run(rows[0].key)
    if run.row.status == "damaged":
        raise InputError(run.row.problem)
    return run
