"""The `ctxagent` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ctxagent.cli import evaluate, machine, solve, tasks_make, tasks_prepare
from ctxagent.cli.running import print_failure

app = typer.Typer(
    help="Fix an issue in a sandbox, with cited evidence for each edit and a proof of the fix.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (solve.solve, machine.serve, machine.doctor, machine.clean):
    app.command()(command)

evaluation = typer.Typer(help="Score a model on tasks, and compare scores.", no_args_is_help=True)
evaluation.command()(evaluate.swebench)
evaluation.command()(evaluate.compare)
app.add_typer(evaluation, name="eval")

tasks = typer.Typer(help="Make tasks from a repository, and build environments ahead.", no_args_is_help=True)
tasks.command()(tasks_make.make)
tasks.command()(tasks_prepare.prepare)
app.add_typer(tasks, name="tasks")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ctxagent {version('ctxagent')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that is not UTF-8 must not cost the result.
    if "--json" not in sys.argv:
        app()
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:  # A usage error, which --json must report as JSON too.
        print_failure(error.format_message(), as_json=True)
        sys.exit(2)
