"""`ctxagent tasks practice`."""

import json
from typing import Annotated

from typer import Option

from ctxagent.cli import options
from ctxagent.cli.live import LiveView
from ctxagent.cli.running import messages, reported_errors, run_interruptibly
from ctxagent.common.text import printable
from ctxagent.store import load_config
from ctxagent.store.pair import Split
from ctxagent.training.practice.build import ALL_FUNCTIONS, Practice


def practice(
    split: Annotated[Split, Option(help="`test` has functions and wordings that no other split has.")] = "test",
    functions: Annotated[int, Option(min=1, metavar="N", help="At most this many functions.")] = ALL_FUNCTIONS,
    pairs: Annotated[bool, Option("--pairs", help="Print the path of the split's pairs instead.")] = False,
    sandbox: options.Sandbox = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make the one-line bugs that the small presets train on, once, and print the path of their file."""
    with reported_errors(as_json=as_json):
        config = load_config(config_file, options.run_overrides(locals()))
        with LiveView(messages, []) as view:
            data = Practice(functions, config, view)
            path = run_interruptibly(data.pairs(split) if pairs else data.tasks(split))
    print(json.dumps({"out": str(path)}) if as_json else printable(str(path)))
