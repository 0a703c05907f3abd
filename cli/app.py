"""The `ctxagent` command."""

import atexit
import builtins
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from ctxagent.cli.running import print_failure

# Each command's module in this package. Its function is named after its last word, with `_` after a builtin's name.
_COMMANDS = {
    "solve": "solve",
    "apply": "apply",
    "verify": "verify",
    "report": "browse",
    "view": "browse",
    "train": "train",
    "export": "export",
    "feedback": "feedback",
    "serve": "machine",
    "doctor": "machine",
    "clean": "machine",
    "eval swebench": "evaluate",
    "eval compare": "evaluate",
    "eval probe": "probe",
    "eval grounding": "grounding",
    "eval judge": "judge_eval",
    "judge score": "judge",
    "judge build": "judge",
    "judge teach": "judge_train",
    "judge vote": "judge_train",
    "judge train": "judge_train",
    "judge distil": "judge_train",
    "tasks make": "tasks_make",
    "tasks prepare": "tasks_prepare",
    "tasks practice": "tasks_practice",
    "nightly schedule": "nightly",
    "policy list": "policy",
    "policy show": "policy",
    "policy promote": "policy",
    "policy rollback": "policy",
    "policy export": "policy",
    "policy sync": "policy",
    "pairs mine": "pairs",
    "pairs review": "pairs",
    "pairs audit": "pairs",
    "pairs neighbours": "pairs_neighbours",
    "pairs probe-set": "pairs_neighbours",
    "pairs render": "pairs_images",
    "pairs retrieve": "pairs_images",
    "pairs edit": "pairs_images",
    "pairs sheet": "pairs_images",
}
# A group that is not listed here is a command too.
_GROUPS = {
    "eval": "Score a model on tasks, selection and grounding, and compare scores.",
    "tasks": "Make tasks from a repository, and build environments ahead.",
    "pairs": "Make contrastive pairs from runs, repositories and images, and check them.",
    "judge": "Judge whole runs, train a judge, and learn from what it chooses.",
    "policy": "See, promote and roll back the policies that `nightly` has stored.",
}


def build_app(arguments: Sequence[str] = (), *, shows_help: bool = True) -> typer.Typer:
    """If `arguments` name a command, only that one is imported, so that none pays for the others at start-up.

    If they name none, all are imported for their help, unless no help will be shown.
    """
    app = typer.Typer(
        help="Fix an issue in a sandbox, with cited evidence for each edit and a proof of the fix.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    groups = {"": app}
    named = [name for name in _COMMANDS if name.split() == list(arguments[: len(name.split())])]
    in_group = [name for name in _COMMANDS if name.split()[:1] == list(arguments[:1])]
    if not (named or in_group or shows_help):
        for word in dict.fromkeys(name.split()[0] for name in _COMMANDS):
            app.command(word)(lambda: None)
        return app
    for name in named or in_group or _COMMANDS:
        group, _, word = name.rpartition(" ")
        module = importlib.import_module(f"ctxagent.cli.{_COMMANDS[name]}")
        if group not in groups:
            if group in _GROUPS:
                groups[group] = typer.Typer(help=_GROUPS[group], no_args_is_help=True)
            else:
                groups[group] = typer.Typer(callback=getattr(module, group), invoke_without_command=True)
            app.add_typer(groups[group], name=group)
        function = word.replace("-", "_")
        groups[group].command(word)(getattr(module, function + "_" * hasattr(builtins, function)))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ctxagent {version('ctxagent')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(gc.freeze)  # Spares the last collection, which takes half a second after swebench or torch.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that is not UTF-8 must not cost the result.
    if "_CTXAGENT_COMPLETE" in os.environ:
        typed = os.environ.get("_TYPER_COMPLETE_ARGS") or os.environ.get("COMP_WORDS", "")
        app = build_app(typed.split()[1:], shows_help=False)
    else:
        app = build_app(sys.argv[1:], shows_help=sys.argv[1:] != ["--version"])
    if "--json" not in sys.argv:
        app()
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:  # A usage error, which --json must report as JSON too.
        print_failure(error.format_message(), as_json=True)
        sys.exit(2)
