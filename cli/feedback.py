"""`ctxagent feedback`."""

import json
from typing import Annotated

from typer import Argument, Option

from ctxagent.agent.delivery.sharing import give_feedback
from ctxagent.cli import options
from ctxagent.cli.running import reported_errors
from ctxagent.common.text import printable
from ctxagent.store import load_config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.shared import FeedbackVerdict


def feedback(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder, or `last`.")],
    verdict: Annotated[FeedbackVerdict, Argument(help="Whether its patch was right.")],
    note: Annotated[str, Option(metavar="TEXT", help="Kept with the verdict, and never trained on.")] = "",
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Label a run for `nightly`. An accepted run is imitated, and a rejected one is not trained on."""
    with reported_errors(as_json=as_json):
        config = load_config(config_file, options.overrides(settings))
        folder = give_feedback(run, verdict, note, config.share, redactor_for(config))
    if as_json:
        print(json.dumps({"run": str(folder), "verdict": verdict, "shared": bool(config.share.place)}))
    else:
        sent = ", and sent it" if config.share.place else ""
        print(printable(f"{verdict.capitalize()}ed {folder}{sent}."))
