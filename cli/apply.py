"""`ctxagent apply`."""

from typing import Annotated

from typer import Argument, Option

from ctxagent.agent.delivery.apply import apply_run
from ctxagent.agent.delivery.sharing import find_run
from ctxagent.cli.live import LiveView
from ctxagent.cli.running import messages, reported_errors, stopped_by_signals
from ctxagent.common.text import printable


def apply(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder, or `last`.")],
    repo: Annotated[
        str | None,
        Option(metavar="DIR", help="The checkout. By default the run's own, or this folder if the run had a URL."),
    ] = None,
) -> None:
    """Write a run's patch into your checkout, as `solve --apply` does.

    It is merged with what you have changed since. If that cannot be done, nothing is written, and the exit code is 2.
    """
    with reported_errors(), stopped_by_signals("The checkout holds the whole patch or none of it.", as_json=False):
        folder = apply_run(find_run(run), repo, LiveView(messages, [], show_steps=False))
    print(printable(f"The patch is in {folder}."))
