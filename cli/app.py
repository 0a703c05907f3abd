"""The `ctxagent` command: the list of all commands, and the loading of the one that was named.

Help that lists commands, and the completion of their names, need only this file. So Typer is its one import at the top.
"""

import atexit
import functools
import gc
import io
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


class Listing(NamedTuple):
    """A command's `module:function` in this package, and its line in a list. A mere group has no function."""

    function: str | None
    summary: str


JOBS = {
    "Fix an issue": {
        "solve": Listing("solve:solve", "Fix an issue in a sandbox, and prove the fix."),
        "revise": Listing("revise:revise", "Go on from a run or a pull request, with a reviewer's request."),
        "check": Listing("check:check", "Check that anyone's change fixes something and breaks nothing."),
        "apply": Listing("runs:apply", "Write a run's patch into your checkout."),
        "verify": Listing("verify:verify", "Check a run's citations, patch and proof again."),
        "hook": Listing(None, "Make Codex, Gemini CLI or Claude Code pass `check` before it stops."),
    },
    "Look at runs": {
        "report": Listing("view:report", "Write one HTML page for a run."),
        "view": Listing("view:view", "Browse runs, batches, pairs, training and nights."),
        "export": Listing("runs:export", "Write runs as ATIF, or as chat rows for fine-tuning."),
    },
    "Measure a model": {
        "eval": Listing(None, "Score a model or a judge, and compare scores."),
        "tasks": Listing(None, "Make tasks, and build their environments ahead of time."),
    },
    "Train": {
        "pairs": Listing(None, "Make contrastive pairs, and check them."),
        "train": Listing("train:train", "Fine-tune the agent's policy."),
        "judge": Listing(None, "Score whole runs with a judge, and train one."),
    },
    "Improve every night": {
        "nightly": Listing("nightly:nightly", "Train on your repositories, and promote a better policy."),
        "feedback": Listing("runs:feedback", "Accept or reject a run, for the next night's training."),
        "policy": Listing(None, "List, promote and roll back the stored policies."),
    },
    "Look after this machine": {
        "doctor": Listing("machine:doctor", "Check the sandbox, the endpoint and the GPU."),
        "serve": Listing("machine:serve", "Keep a vLLM server running."),
        "clean": Listing("machine:clean", "Free the disk space of caches and crashed runs."),
    },
}
GROUPS = {
    "hook": {
        "install": Listing("hook:install", "Add the hook to an agent's settings."),
        "uninstall": Listing("hook:uninstall", "Take the hook out of an agent's settings."),
        "run": Listing("hook:run", "Answer one of an agent's hook events. The agent calls this."),
    },
    "eval": {
        "swebench": Listing("eval:swebench", "Solve and grade a batch of tasks."),
        "compare": Listing("eval:compare", "Test whether one batch resolved more tasks than another."),
        "grounding": Listing("eval:grounding", "Score how well the runs' citations support the fix."),
        "probe": Listing("eval:probe", "Score models on picking the context that supports an answer."),
        "judge": Listing("eval:judge", "Score a judge on Long-RewardBench, or on your own items."),
    },
    "tasks": {
        "make": Listing("tasks:make", "Make training tasks from a repository."),
        "prepare": Listing("tasks:prepare", "Pull or build the tasks' environments ahead of a batch."),
        "practice": Listing("tasks:practice", "Make the one-line bugs that the small presets train on."),
    },
    "pairs": {
        "mine": Listing("pairs:mine", "Mine pairs from runs that fixed issues in the same code."),
        "neighbours": Listing("pairs:neighbours", "Make pairs whose contexts differ in one decisive line."),
        "probe-set": Listing("pairs:probe_set", "Build a set of pairs for `eval probe`."),
        "render": Listing("pairs:render", "Make image pairs by drawing a chart or a page twice."),
        "retrieve": Listing("pairs:retrieve", "Make image pairs from images that look alike."),
        "edit": Listing("pairs:edit", "Make image pairs with an image-editing model."),
        "review": Listing("pairs:review", "Decide on the pairs that the verifier was unsure of."),
        "audit": Listing("pairs:audit", "Look for shortcuts that give the label away."),
        "sheet": Listing("pairs:sheet", "Draw image pairs side by side."),
    },
    "judge": {
        "score": Listing("judge:score", "Have the judge read whole runs and score them."),
        "build": Listing("judge:build", "Make items on which to score or train a judge."),
        "teach": Listing("judge:teach", "Make training examples for stage 1, from a teacher model."),
        "vote": Listing("judge:vote", "Make training examples for stage 2, from judges' votes."),
        "train": Listing("judge:train", "Fine-tune a judge."),
        "distil": Listing("judge:distil", "Have the judge choose the runs that a policy should imitate."),
    },
    "nightly": {
        "schedule": Listing("nightly:schedule", "Print a timer, a cron line or a CronJob that runs `nightly`."),
    },
    "policy": {
        "list": Listing("policy:list_versions", "List the stored versions and their scores."),
        "show": Listing("policy:show", "Show a version's data, settings and scores."),
        "promote": Listing("policy:promote", "Serve a version from now on."),
        "rollback": Listing("policy:rollback", "Serve the version before the current one."),
        "export": Listing("policy:export", "Copy a version out as a standard PEFT folder."),
        "sync": Listing("policy:sync", "Load the promoted policy into your own vLLM server."),
    },
}
_TOP_LEVEL = {name: entry for entries in JOBS.values() for name, entry in entries.items()}


def main() -> None:
    atexit.register(gc.freeze)  # Spares the last collection, which takes half a second after swebench or torch.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that is not UTF-8 must not cost the result.
    if sys.argv[1:3] == ["hook", "run"] and _imported("ctxagent.cli.hook:run_if_as_installed")(sys.argv[3:]):
        return  # Another agent waits for this twice in every turn.
    app = build_app()
    if "--json" not in sys.argv:
        app()
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:  # A usage error, which --json must report as JSON too.
        from ctxagent.cli.output import print_failure

        print_failure(error.format_message(), as_json=True)
        sys.exit(2)


def build_app() -> typer.Typer:
    """Make the application, with a placeholder for each command until it is named."""
    app = typer.Typer(
        cls=_LazyGroup,
        callback=_top_level_options,
        help="Fix an issue in a sandbox, with cited evidence for each edit and a proof of the fix.",
        epilog="Start with `ctxagent solve REPO ISSUE`. Each command has its own `--help`.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for job, entries in JOBS.items():
        _add_placeholders(app, entries, job)
    return app


def _add_placeholders(app: typer.Typer, entries: dict[str, Listing], panel: str | None = None) -> None:
    for name, entry in entries.items():
        app.command(name, help=entry.summary, rich_help_panel=panel)(lambda: None)


def _load(group: str | None, name: str) -> Any:
    """Import a command and build it, or build a group of placeholders."""
    entry = (GROUPS[group] if group else _TOP_LEVEL)[name]
    function = _imported(f"ctxagent.cli.{entry.function}") if entry.function else None
    if function and (group or name not in GROUPS):
        return _command(name, function)
    app = typer.Typer(
        cls=_LazyGroup,
        name=name,
        callback=function,
        help=function.__doc__ if function else entry.summary,
        invoke_without_command=function is not None,
        no_args_is_help=function is None,
        rich_markup_mode="markdown",
    )
    _add_placeholders(app, GROUPS[name])
    return typer.main.get_group(app)


def _imported(name: str) -> Any:
    """Import with the garbage collector paused. Modules leave no garbage, and looking for it takes a tenth longer."""
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()


def _command(name: str, function: Callable[..., None]) -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode="markdown")
    app.command(name, cls=_Command)(function)
    return typer.main.get_command(app)


# Typer keeps the types of its contexts and parameters private, hence `Any`.
class _LazyGroup(TyperGroup):
    """A group that swaps a placeholder for the real command when the command line names it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, _load(self.name, name) if name else None, rest

    def get_params(self, ctx: Any) -> list[Any]:
        return _with_verbose(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        _start_debug_log(ctx)
        return super().invoke(ctx)


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_verbose(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        _start_debug_log(ctx)
        return super().invoke(ctx)


def _with_verbose(parameters: list[Any]) -> list[Any]:
    """Add `--verbose` before `--help`, and keep Typer from printing `<bool>` after each flag."""
    *own, help_option = parameters
    parameters = [*own, _verbose_option(), help_option]
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
            # Typer's own flags default to None, and it would import pydantic to validate that.
            parameter.default = bool(parameter.default)
    return parameters


@functools.cache
def _verbose_option() -> Any:
    """Build the option that all commands share. No command's function receives its value."""
    option = typer.Option(
        "--verbose", callback=_note_verbose, expose_value=False, help="Show the debug log on standard error."
    )

    def declaration(verbose: Annotated[bool, option] = False) -> None: ...

    return _command("", declaration).params[0]


def _note_verbose(context: typer.Context, wanted: bool) -> None:
    if wanted:
        context.meta["verbose"] = True  # A group's context shares this with its commands'.


def _start_debug_log(context: typer.Context) -> None:
    """Obey `--verbose` once the command's other options are known, since they may hold secrets."""
    if context.meta.get("verbose"):
        from ctxagent.cli.options import redactor_for_options
        from ctxagent.common.log import show_debug_log

        show_debug_log(redactor_for_options(context.params).for_publishing)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ctxagent {version('ctxagent')}")
        raise typer.Exit


def _top_level_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""
