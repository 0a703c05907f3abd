"""The commands that show runs in a browser: `report` and `view`."""

import contextlib
import json
import os
import signal
import sys
import threading
import webbrowser
from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from ctxagent.agent.delivery.sharing import find_run
from ctxagent.cli import options
from ctxagent.cli.options import option
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import reported_errors
from ctxagent.common.text import printable
from ctxagent.store.secrets import users_redactor
from ctxagent.viewer.loading.catalogue import Catalogue, single_run
from ctxagent.viewer.records import Tab
from ctxagent.viewer.reports import write_report
from ctxagent.viewer.server import ViewerServer


def report(
    run: Annotated[str, Argument(metavar="RUN_DIR", help="A run's folder, another agent's trajectory, or `last`.")],
    out: Annotated[Path, option("FILE.html", "The page to write.")] = Path("report.html"),
    as_json: options.Json = False,
) -> None:
    """Write one self-contained HTML page for a run: the verdict, the patch to take, its evidence and the steps."""
    with reported_errors(as_json=as_json):
        write_report(single_run(run, users_redactor().values), out.expanduser())
    print(json.dumps({"out": str(out)}) if as_json else printable(f"Wrote {out}."))


def view(
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[PATH]...", help="Runs, `last`, batches, pairs, training or state folders. By default yours."
        ),
    ] = None,
    port: Annotated[
        int | None, option("N", "The port. By default 8765, or a free one if that is taken.", min=0, max=65535)
    ] = None,
    browser: Annotated[bool, Option("--open/--no-open", help="Open a browser, if there is a screen.")] = True,
    as_json: options.Json = False,
) -> None:
    """Browse runs, batches, pairs, training curves and nights. It serves this machine alone, until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reported_errors(as_json=as_json), contextlib.suppress(KeyboardInterrupt):
        given = [find_run("last") if path == Path("last") and not path.exists() else path for path in paths or []]
        catalogue = Catalogue(given, users_redactor().values)
        with ViewerServer(catalogue, port) as server:
            with ProgressDisplay(status="Looking for runs") as progress:
                catalogue.scan(lambda found: progress.count("Looking for runs", found))
            if not any(map(catalogue.items, get_args(Tab))):
                progress.line("No runs, pairs, training or nights are there yet. Any that come will be shown.")
            print(json.dumps({"url": server.url}) if as_json else server.url, flush=True)
            progress.line("The address holds a key to your code: keep it to yourself. Ctrl-C stops the viewer.")
            if browser and not as_json and _has_screen():
                threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
            server.serve_forever()


def _has_screen() -> bool:
    """Tell whether a window can open. Otherwise `webbrowser` would start a text browser in this terminal."""
    return sys.stdout.isatty() and (sys.platform == "darwin" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)))
