"""`ctxagent eval`: each command, followed by its tables. A command imports its own machinery when it runs."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.options import LIMITS, MODEL, OUTPUT, flag, option
from ctxagent.cli.output import Printer, describe_usage
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import (
    Interrupted,
    fail,
    reported_errors,
    run_interruptibly,
    stopped_by_signals,
    stray_output_to_stderr,
)
from ctxagent.common.extras import optional
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.text import counted, printable, shortened
from ctxagent.evals.probe.probed_models import Wanted, read_probed_models
from ctxagent.evals.rewardbench.rows import OFFICIAL
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.evaluation import Outcome
from ctxagent.store.judge_data import Cell, JudgeReport
from ctxagent.store.pair import Split
from ctxagent.store.probe import Difference, Group, ProbeReport, Rate
from ctxagent.store.trajectory import Usage

Json = dict[str, Any]

BATCH, REFERENCE = "Batch", "Reference fix"

_ROWS_SHOWN = 20
_LABEL_WIDTH = 13
_WAYS = {
    "first": "First attempt",
    "mean": "Mean attempt",
    "proofs": "Proofs alone",
    "judge": "Judge alone",
    "both": "Both",
    "oracle": "Oracle",
}
_CITATION_COUNTS = ("cited", "valid", "supporting", "related")
_CITATION_STYLES = {"supporting": "green", "related": "yellow", "invalid": "red"}


def swebench(
    out: Annotated[Path, option("DIR", "The batch's folder. Run the same command to resume.", OUTPUT)],
    tasks: options.Tasks = "verified",
    instance: options.Instances = None,
    filters: options.Filters = None,
    split: options.Split = None,
    limit: options.Limit = None,
    predictions: Annotated[str | None, option("gold|FILE", "Grade these patches, and solve nothing.", BATCH)] = None,
    harness: Annotated[
        Literal["ctxagent", "mini"], option(None, "The agent that solves the tasks. `mini` is mini-swe-agent.", BATCH)
    ] = "ctxagent",
    attempts: Annotated[
        int,
        Option(
            "--attempts", "-k", metavar="N", min=1, help="The number of attempts at each task.", rich_help_panel=BATCH
        ),
    ] = 1,
    workers: Annotated[int, option("N", "How many attempts run at once.", BATCH, min=1, max=4096)] = 8,
    ray: Annotated[str | None, option("ADDRESS", "Run on this Ray cluster.", BATCH)] = None,
    test_timeout: Annotated[
        float, option("S", "The time limit for one run of a task's tests.", LIMITS, min=1, max=1e6)
    ] = 1800,
    grading_network: Annotated[
        bool, option(None, "Grade in official images with the network, as their harness does.", BATCH)
    ] = True,
    base_url: options.BaseUrl = None,
    model: options.Model = None,
    api: options.Api = None,
    judge: options.Judge = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    platform: options.Platform = None,
    evidence: options.Evidence = None,
    tries: options.Tries = None,
    best_of: options.BestOf = None,
    max_steps: options.MaxSteps = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    max_time: options.MaxTime = None,
    command_timeout: options.CommandTimeout = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Solve and grade tasks: SWE-bench Verified by default. Limits apply to each attempt.

    Exits 0 whatever the score, 2 on bad input or an unknown --instance, and 3 if a task failed for infrastructure.
    """
    from ctxagent.evals.batch.attempt import Harness, Job
    from ctxagent.evals.batch.predictions import read_predictions
    from ctxagent.evals.batch.run import Batch
    from ctxagent.evals.tasks.loading import Selection, TaskSet

    with reported_errors(as_json=as_json):
        limits = {"max_steps": max_steps, "max_tokens": max_tokens, "max_cost": max_cost, "max_time": max_time}
        config = options.read_config(
            config_file,
            settings,
            model={"base_url": base_url, "name": model, "api": api},
            judge={"name": judge},
            sandbox={"kind": sandbox, "platform": platform},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret},
            agent={"evidence": evidence, "tries": tries, "best_of": best_of, "command_timeout": command_timeout}
            | limits,
        )
        given = read_predictions(predictions) if predictions and predictions != "gold" else None
        source: Harness = "predictions" if given else "gold" if predictions else harness
        task_set = TaskSet(tasks, Selection(instance or (), filters or (), split, limit))
        with stray_output_to_stderr(), ProgressDisplay(config.model.secrets, status="Reading the tasks") as progress:
            tally = _Tally(progress)
            job = Job(config, source, test_timeout, grading_network, out)
            batch = Batch(job, task_set, attempts, workers, given, ray, progress, tally.start, tally.add)
            summary = run_interruptibly(batch.run())
    if as_json:
        print(json.dumps(summary))
    else:
        _show_batch(Printer(label_width=_LABEL_WIDTH), summary)
    if any(each.status in ("infrastructure", "image_missing") for each in tally.outcomes):
        raise typer.Exit(3)
    if any(each.status == "unknown_instance" and each.instance_id in (instance or ()) for each in tally.outcomes):
        raise typer.Exit(2)


class _Tally:
    """Keeps a batch's outcomes, and shows each. Those that come before `start` are faults of the input."""

    def __init__(self, progress: ProgressDisplay) -> None:
        self.outcomes: list[Outcome] = []
        self._progress = progress
        self._resolved = 0

    def start(self, total: int) -> None:
        self._progress.count("Running the tasks", 0, total)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._resolved += outcome.status == "resolved"
        self._progress.outcome(outcome)
        self._progress.status(f"{self._resolved} resolved")


def _show_batch(out: Printer, summary: Json) -> None:
    for title in ("repo", "difficulty"):
        if len(groups := summary[f"by_{title}"]) > 1:
            table = Table(title.capitalize(), "Tasks", "Resolved [95% interval]", box=None)
            for name, group in groups.items():
                table.add_row(Text(printable(name)), str(group["graded"]), Text(_resolve_rate(group)))
            out.console.print(table, "")
    for problem in summary["problems"][:_ROWS_SHOWN]:
        official = " The official grader calls it resolved." if problem["official"] else ""
        out.field(problem["status"], f"{problem['instance_id']}: {shortened(problem['detail'], 300)}{official}")
    if agent := summary["agent"]:
        out.field("Effort", f"{agent['mean_steps']:.1f} steps an episode. {describe_usage(Usage(**agent['usage']))}")
        out.field("Refusals", ", ".join(f"{count} {code}" for code, count in agent["refusals"].items()) or "none")
        if ids := agent["lacked_images_ids"]:
            out.field("Images", f"The model was not shown all those of {len(ids)} tasks, first {ids[0]}.")
        for status in filter(agent.get, ("proven", "unproven")):
            out.field(status.capitalize(), f"{agent[f'{status}_and_resolved']} of {agent[status]} were resolved")
    if best_of := summary.get("best_of"):
        _show_best_of(out, best_of)
    if summary["attempts"] > 1:
        out.field("pass@k", ", ".join(f"{k}: {p:.1%}" for k, p in summary["pass_at_k"].items() if p is not None))
    # Tasks that could not be graded are seldom a fair sample, so the headline counts them as unresolved.
    of_all = {"resolve_rate": summary["resolve_rate_of_all"], "interval": summary["interval_of_all"]}
    out.field("Resolved", f"{_resolve_rate(of_all)} of {counted(summary['tasks'], 'task')}")
    if stale := summary.get("stale_ids"):
        advice = "Run the batch on them to grade them again."
        out.field("Stale", f"{len(stale)} tasks, first {stale[0]}, keep a grade from other settings. {advice}")
    if missing := summary["tasks"] - summary["graded"]:
        graded = f" Of the {summary['graded']} others, {_resolve_rate(summary)} are resolved."
        out.field("Not graded", f"{missing}, which count as unresolved.{graded if summary['graded'] else ''}")


def _show_best_of(out: Printer, best_of: Json) -> None:
    headings = f"Best of {best_of['size']}", "Resolved [95% interval]", "Points over the mean", "Of the oracle's"
    table = Table(*headings, box=None, pad_edge=False)
    for name, way in best_of["ways"].items():
        low, high = (100 * bound for bound in way["gain_interval"])
        gain = f"{100 * way['gain']:+.1f} [{low:+.1f}, {high:+.1f}]" if name != "mean" else ""
        recovered = f"{way['recovered']:.0%}" if way["recovered"] is not None and name not in ("first", "mean") else ""
        table.add_row(_WAYS[name], Text(_resolve_rate(way)), Text(gain), recovered)
    out.console.print("", table, "", sep="\n")
    if failures := best_of["judge_failures"]:
        out.field("Judge", f"It gave no verdict in {failures} contests. Run the same command to ask it again.")
    if problem := best_of["judge_problem"]:
        out.field("Judge", f"For example: {problem}")
    if crashed := best_of["crashed_attempts"]:
        out.field("Crashed", f"{crashed} attempts. The others at their tasks went on.")


def _resolve_rate(group: Json) -> str:
    low, high = group["interval"]
    return "none" if group["resolve_rate"] is None else f"{group['resolve_rate']:.1%} [{low:.1%}, {high:.1%}]"


def compare(
    a: Annotated[Path, Argument(metavar="A", help="The --out folder of one batch.")],
    b: Annotated[Path, Argument(metavar="B", help="The --out folder of another batch.")],
    as_json: options.Json = False,
) -> None:
    """Test whether B resolves more or fewer tasks than A, on the tasks that both graded."""
    from ctxagent.evals.batch.folder import BatchFolder
    from ctxagent.evals.batch.summary import compare as compare_outcomes

    with reported_errors(as_json=as_json):
        comparison = compare_outcomes(BatchFolder(a).outcomes(), BatchFolder(b).outcomes())
    if as_json:
        print(json.dumps(comparison))
    else:
        _show_comparison(Printer(label_width=_LABEL_WIDTH), comparison)


def _show_comparison(out: Printer, comparison: Json) -> None:
    low, high = (100 * bound for bound in comparison["interval"])
    out.field("Tasks", f"{comparison['tasks']} graded in both, {comparison['left_out']} left out")
    out.field("A", _resolve_rate(comparison["a"]))
    out.field("B", _resolve_rate(comparison["b"]))
    out.field("B - A", f"{100 * comparison['difference']:+.1f} points [{low:+.1f}, {high:+.1f}]")
    verdict = "The difference is significant at 5%." if comparison["p_value"] < 0.05 else "No difference is shown."
    counts = f"B gains on {len(comparison['gained_ids'])} tasks and loses on {len(comparison['lost_ids'])}"
    out.field("Paired test", f"{counts}; p = {comparison['p_value']:.3g}. {verdict}")


def grounding(
    paths: Annotated[
        list[Path], Argument(metavar="RUN...", help="The --out folder of `eval swebench`, or of single runs.")
    ],
    tasks: Annotated[
        str | None, option("FILE|DATASET", "The tasks that hold the fixes, as for `eval swebench`.", REFERENCE)
    ] = None,
    instance: Annotated[
        str | None, option("ID", "The task of a single run, if its issue's text is not the task's.", REFERENCE)
    ] = None,
    patch: Annotated[Path | None, option("FILE", "The reference fix, as a unified diff.", REFERENCE)] = None,
    as_json: options.Json = False,
) -> None:
    """Score whether runs cited the lines that the reference fix touches, or the failure that they cause.

    Exits 0 whatever the score, and 2 if no run could be scored.
    """
    from ctxagent.evals.grounding.report import References, find_runs, score, summarise

    stopping = stopped_by_signals("Nothing was changed.", as_json=as_json)
    with reported_errors(as_json=as_json), stopping, stray_output_to_stderr(), ProgressDisplay() as progress:
        progress.status("Looking for runs")
        runs = list(find_runs(paths))
        if patch and len({run.task for run in runs if run.task}) > 1:
            raise InputError("--patch is the fix of one task, and these runs are of several. Give --tasks instead.")
        references = References(patch=patch, tasks=tasks, instance=instance)
        rows, skipped = [], []
        for done, run in enumerate(runs):
            progress.count("Scoring", done, len(runs))
            try:
                rows.append(score(run, references))
            except InputError as error:
                skipped.append({"path": str(run.path), "reason": str(error)})
        report = summarise(rows, skipped)
    if as_json:
        print(json.dumps(report))
    else:
        _show_grounding(Printer(), report)


def _show_grounding(out: Printer, report: Json) -> None:
    runs = report["runs"]
    for each in runs[0]["citations"] if len(runs) == 1 else ():
        source, quote = shortened(each["source"], 20), shortened(" ".join(each["text"].split()), 160)
        grade = f"{each['grade']:<10}", _CITATION_STYLES.get(each["grade"], "dim")
        out.line(grade, f" {each['reply']} cites {source}: {quote}")
    table = Table("Run", *map(str.capitalize, _CITATION_COUNTS), "Score", box=None)
    for run in sorted(runs, key=lambda run: run["score"])[:_ROWS_SHOWN]:
        name = Text(printable(run["task"] or run["path"]), overflow="fold")
        table.add_row(name, *(str(run[count]) for count in _CITATION_COUNTS), f"{run['score']:+.2f}")
    if len(runs) > _ROWS_SHOWN:
        table.add_row(f"{len(runs) - _ROWS_SHOWN} more, with higher scores", style="dim")
    if len(runs) > 1:
        totals = (str(report[count]) for count in _CITATION_COUNTS)
        table.add_row("All", *totals, f"{report['mean_score']:+.2f}", style="bold")
    out.console.print(table, "")
    outcomes = ["resolved", "unresolved"]
    if any(row["not_graded"] for row in report["table"].values()):
        outcomes.append("not_graded")
    square = Table("", *(outcome.replace("_", " ").capitalize() for outcome in outcomes), box=None)
    for name, row in report["table"].items():
        square.add_row(name.capitalize(), *(str(row[outcome]) for outcome in outcomes))
    out.console.print(square, "")
    for each in report["skipped"][:_ROWS_SHOWN]:
        out.line((f"Skipped {each['path']}: {each['reason']}", "yellow"))
    low, high = report["interval"]
    counts = f"{len(runs)} scored, {len(report['skipped'])} skipped"
    out.line(f"Grounded: {report['grounded_rate']:.1%} [{low:.1%}, {high:.1%}] ({counts})")


def probe(
    pairs: Annotated[
        list[str], Argument(metavar="PAIRS...", help="Files of pairs or of the paper's rows, or a Hub data set.")
    ],
    model: Annotated[
        list[str] | None,
        option("NAME[@URL]", "A Hugging Face name, a folder or an adapter; or a server's model. Repeatable.", MODEL),
    ] = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    method: Annotated[
        Wanted, option(None, "How the choice is read. `auto` reads letter logits wherever they are given.", MODEL)
    ] = "auto",
    workers: Annotated[int, option("N", "How many requests run at once.", MODEL, min=1, max=1024)] = 8,
    split: Annotated[Split | None, option(None, "Take only the pairs of this split.")] = None,
    limit: Annotated[int | None, option("N", "Take only the first N pairs.", min=1)] = None,
    out: Annotated[
        Path | None, option("DIR", "The folder for the answers, report and plot. Give it again to resume.", OUTPUT)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Compare models on picking which of two contexts supports an answer. Each pair is asked in both orders.

    Exits 0 whatever the score, 2 on bad input, and 3 if a model fails.
    """
    from ctxagent.evals.probe.items import read_items
    from ctxagent.evals.probe.run import Probe

    def configure(own: Json) -> ModelConfig:
        shared = options.overrides(settings, model={"base_url": base_url, "api": api})
        return load_config(config_file, merge_settings(shared, {"model": own})).model

    with reported_errors(as_json=as_json):
        models = read_probed_models(model or [], configure, method)
        folder = out or state_dir("probes") / new_run_folder().name
        try:
            with stray_output_to_stderr(), ProgressDisplay(status="Reading the pairs") as progress:
                items = read_items(pairs, split, limit)
                if not out:
                    progress.line((f"To resume, or to add a model later, pass --out {folder}", "dim"))
                report = run_interruptibly(Probe(items, folder, workers, progress, progress.count).run(models))
        except (Interrupted, KeyboardInterrupt) as interruption:
            exit_code = interruption.exit_code if isinstance(interruption, Interrupted) else 130
            fail(f"Interrupted. To resume, run it again with --out {folder}.", exit_code, as_json=as_json)
        plot = _write_plot(report, folder / "probe.png")
    if as_json:
        print(json.dumps(report.model_dump() | {"out": str(folder), "plot": plot and str(plot)}))
    else:
        _show_probe(Printer(), report)
        print(printable(f"\nThe answers and report{' and plot' if plot else ''}: {folder}"))


def _write_plot(report: ProbeReport, path: Path) -> Path | None:
    try:
        plots = optional("ctxagent.viewer.plots", "plots")
    except InputError as error:
        Printer(stderr=True).line((f"No plot was drawn. {error}", "yellow"))
        path.unlink(missing_ok=True)  # It would show an earlier report.
        return None
    write_atomically(path, plots.plot_probe(report))
    return path


def _show_probe(out: Printer, report: ProbeReport) -> None:
    models = report.models
    columns = (Column(Text(printable(model.model), overflow="fold"), overflow="fold") for model in models)
    table = Table("% [95% interval]", Column("Pairs", justify="right"), *columns, box=None)

    def row(name: str, cells: Iterable[str], pairs: int | str = "", style: str = "") -> None:
        if any(filled := list(cells)):
            table.add_row(Text(printable(name)), str(pairs), *map(Text, filled), style=style)

    def breakdown(title: str, groups: Sequence[dict[str, Group]]) -> None:
        table.add_row(title, style="dim")
        for name, group in groups[0].items():
            row(f"  {name}", (_accuracy(own[name]) for own in groups), group.pairs)

    row("Method", (model.method for model in models))
    row("Accuracy", map(_accuracy, models), report.pairs, "bold")
    row("Less the first's", (_difference(model.versus_first) for model in models))
    row("Right in both orders", (_probe_rate(model.both_orders) for model in models))
    row("Order-free", (_probe_rate(model.order_free) for model in models))
    row("Chose A", (_probe_rate(model.chose_a) for model in models))
    row("Position bias", ("" if m.position_bias is None else f"{100 * m.position_bias:+.1f}" for m in models))
    row("Unparsed replies", (str(model.unparsed) for model in models))
    row("Pairs past the window", (str(model.too_long) for model in models))
    breakdown("By kind", [model.by_kind for model in models])
    breakdown("By estimated tokens", [model.by_length for model in models])
    out.console.print(table)


def _accuracy(group: Group) -> str:
    if not group.accuracy:
        return "past the window"
    rate = _probe_rate(group.accuracy)
    return f"{rate} of {group.accuracy.pairs}" if group.too_long else rate


def _probe_rate(rate: Rate | None) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*(100 * share for share in (rate.value, *rate.interval))) if rate else ""


def _difference(change: Difference | None) -> str:
    if not change:
        return ""
    value, low, high = (100 * share for share in (change.value, *change.interval))
    return f"{value:+.1f} [{low:+.1f}, {high:+.1f}] p={change.p_value:.2g}"


def judge(
    items: Annotated[
        list[str] | None,
        Argument(metavar="[ITEMS]...", help=f"Folders or files of items. By default {OFFICIAL}, from the Hub."),
    ] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: options.Mode = None,
    task: Annotated[list[str] | None, option("NAME", "Take only this task, such as LongQA. Repeatable.")] = None,
    lengths: Annotated[str | None, option("LIST", "Take only these lengths, such as 4k,8k.")] = None,
    split: Annotated[Split | None, option(None, "Take only this split of the items from `judge build`.")] = None,
    limit: Annotated[int | None, option("N", "Take at most N items of each task, length and form.", min=1)] = None,
    one_order: Annotated[bool, flag("--one-order", "Ask in one shuffled order, as the paper does.")] = False,
    out: Annotated[Path | None, option("DIR", "The folder for the results. Give it again to resume.", OUTPUT)] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Score a judge on Long-RewardBench, or on items from `judge build`, by task and by length.

    Exits 0 whatever the score, 2 on bad input, and 3 if the judge is down.
    """
    from ctxagent.evals.rewardbench.evaluate import JudgeEvaluation
    from ctxagent.evals.rewardbench.lengths import read_lengths

    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProgressDisplay() as progress:
        config = options.read_judge_config(config_file, settings, base_url, name=model, api=api, mode=mode)
        folder = out.expanduser() if out else state_dir("judging") / new_run_folder().name
        wanted = (items or [OFFICIAL], task or [], read_lengths(lengths) if lengths else [], split, limit, one_order)
        evaluation = JudgeEvaluation(*wanted, folder, config, progress, progress.count)
        if not out:
            progress.line((f"To resume, pass --out {folder}", "dim"))
        report = run_interruptibly(evaluation.run())
    if as_json:
        print(json.dumps(report.model_dump() | {"out": str(folder)}))
    else:
        _show_judge(Printer(), report, folder)


def _show_judge(out: Printer, report: JudgeReport, folder: Path) -> None:
    table = Table(
        "% [95%]", "Items", "Positions", "Chance", "Whole order", "Chance", "Unparsed", box=None, padding=(0, 1, 0, 0)
    )

    def row(name: str, cell: Cell, style: str = "") -> None:
        positions, exact = _judge_rate(cell.accuracy, cell.interval), _judge_rate(cell.exact, cell.exact_interval)
        chance, exact_chance, unparsed = (
            f"{100 * share:.1f}" for share in (cell.chance, cell.exact_chance, cell.unparsed)
        )
        cells = (printable(name), str(cell.items), positions, chance, exact, exact_chance, unparsed)
        table.add_row(*map(Text, cells), style=style)

    row("All", report.overall, "bold")
    groups = {"By form": report.by_form, "Pairs by task": report.by_task, "Pairs by length": report.by_length}
    for title, group in (groups | {"Pairs by author": report.by_models}).items():
        if group:
            table.add_row(title, style="dim")
        for name, cell in group.items():
            row(f" {name}", cell)
    out.console.print(table)
    counts = f"{report.overall.cut} items were cut to fit, {report.overall.tied} had ties, {report.failed} failed"
    lines = ["", f"{report.model}: {counts}.", describe_usage(report.usage), f"The report and each verdict: {folder}"]
    out.line("\n".join(lines))


def _judge_rate(value: float, interval: tuple[float, float]) -> str:
    return f"{100 * value:.1f} [{100 * interval[0]:.0f}, {100 * interval[1]:.0f}]"
