"""A batch's progress, and its results as tables."""

from collections import Counter
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ctxagent.agent import Event, Notice
from ctxagent.cli.live import describe_usage
from ctxagent.common.text import printable, shortened
from ctxagent.store.evaluation import Outcome
from ctxagent.store.trajectory import Usage

Json = dict[str, Any]

_PROBLEMS_SHOWN = 20
_WAYS = {
    "first": "First attempt",
    "mean": "Mean attempt",
    "proofs": "Proofs alone",
    "judge": "Judge alone",
    "both": "Both",
    "oracle": "Oracle",
}


class BatchView:
    """A bar on a terminal, and in any case a line for each result."""

    def __init__(self, console: Console) -> None:
        self._console = console
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar = self._progress.add_task("Reading the tasks", total=None)
        self._counts: Counter[str] = Counter()
        self._total = 0
        self.outcomes: list[Outcome] = []

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def start(self, total: int) -> None:
        self._total = total
        self._progress.update(self._bar, total=total, description="")

    def advance(self) -> None:
        self._progress.advance(self._bar)

    def event(self, event: Event) -> None:
        if isinstance(event, Notice) and event.transient:
            self._progress.update(self._bar, description=shortened(" ".join(printable(event.text).split()), 50))
        elif isinstance(event, Notice):
            self._console.print(Text(printable(event.text), "dim"), soft_wrap=True)

    def outcome(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        position = ""
        if self._total:
            self._counts[outcome.status] += 1
            position = f"[{self._counts.total()}/{self._total}] "
            self._progress.update(self._bar, advance=1, description=f"{self._counts['resolved']} resolved")
        if outcome.status != "no_prediction":
            style = "green" if outcome.status == "resolved" else "yellow" if outcome.is_graded else "red"
            name = outcome.instance_id + f" #{outcome.attempt}" * (outcome.attempt > 1)
            said = printable(f" {name}  {shortened(' '.join(outcome.detail.split()), 400)}".rstrip())
            self._console.print(Text.assemble((position, "dim"), (outcome.status, style), said), soft_wrap=True)


def show_summary(console: Console, summary: Json) -> None:
    for title in ("repo", "difficulty"):
        if len(groups := summary[f"by_{title}"]) > 1:
            table = Table(title.capitalize(), "Tasks", "Resolved [95% interval]", box=None)
            for name, group in groups.items():
                table.add_row(Text(printable(name)), str(group["graded"]), Text(_rate(group)))
            console.print(table, "")
    for problem in summary["problems"][:_PROBLEMS_SHOWN]:
        official = " The official grader calls it resolved." if problem["official"] else ""
        _say(console, problem["status"], f"{problem['instance_id']}: {shortened(problem['detail'], 300)}{official}")
    if agent := summary["agent"]:
        _say(
            console, "Effort", f"{agent['mean_steps']:.1f} steps an episode. {describe_usage(Usage(**agent['usage']))}"
        )
        _say(console, "Refusals", ", ".join(f"{count} {code}" for code, count in agent["refusals"].items()) or "none")
        if ids := agent["lacked_images_ids"]:
            _say(console, "Images", f"The model was not shown all those of {len(ids)} tasks, first {ids[0]}.")
        for status in filter(agent.get, ("proven", "unproven")):
            _say(console, status.capitalize(), f"{agent[f'{status}_and_resolved']} of {agent[status]} were resolved")
    if best_of := summary.get("best_of"):
        _show_ways(console, best_of)
    if summary["attempts"] > 1:
        _say(console, "pass@k", ", ".join(f"{k}: {p:.1%}" for k, p in summary["pass_at_k"].items() if p is not None))
    _say(console, "Resolved", f"{_rate(summary)} of {summary['graded']} graded tasks")
    if stale := summary.get("stale_ids"):
        advice = "Run the batch on them to grade them again."
        _say(console, "Stale", f"{len(stale)} tasks, first {stale[0]}, keep a grade from other settings. {advice}")
    if missing := summary["tasks"] - summary["graded"]:
        share = summary["resolve_rate_of_all"]
        _say(console, "Not graded", f"{missing} of {summary['tasks']}. Counting them as unresolved gives {share:.1%}.")


def show_comparison(console: Console, comparison: Json) -> None:
    low, high = (100 * bound for bound in comparison["interval"])
    _say(console, "Tasks", f"{comparison['tasks']} graded in both, {comparison['left_out']} left out")
    _say(console, "A", _rate(comparison["a"]))
    _say(console, "B", _rate(comparison["b"]))
    _say(console, "B - A", f"{100 * comparison['difference']:+.1f} points [{low:+.1f}, {high:+.1f}]")
    verdict = "The difference is significant at 5%." if comparison["p_value"] < 0.05 else "No difference is shown."
    counts = f"B gains on {len(comparison['gained_ids'])} tasks and loses on {len(comparison['lost_ids'])}"
    _say(console, "Paired test", f"{counts}; p = {comparison['p_value']:.3g}. {verdict}")


def _show_ways(console: Console, best_of: Json) -> None:
    headings = f"Best of {best_of['size']}", "Resolved [95% interval]", "Points over the mean", "Of the oracle's"
    table = Table(*headings, box=None, pad_edge=False)
    for name, way in best_of["ways"].items():
        low, high = (100 * bound for bound in way["gain_interval"])
        gain = f"{100 * way['gain']:+.1f} [{low:+.1f}, {high:+.1f}]" if name != "mean" else ""
        recovered = f"{way['recovered']:.0%}" if way["recovered"] is not None and name not in ("first", "mean") else ""
        table.add_row(_WAYS[name], Text(_rate(way)), Text(gain), recovered)
    console.print("", table, "", sep="\n")
    if failures := best_of["judge_failures"]:
        _say(console, "Judge", f"It gave no verdict in {failures} contests. Run the same command to ask it again.")
    if problem := best_of["judge_problem"]:
        _say(console, "Judge", f"For example: {problem}")
    if crashed := best_of["crashed_attempts"]:
        _say(console, "Crashed", f"{crashed} attempts. The others at their tasks went on.")


def _rate(group: Json) -> str:
    low, high = group["interval"]
    return "none" if group["resolve_rate"] is None else f"{group['resolve_rate']:.1%} [{low:.1%}, {high:.1%}]"


def _say(console: Console, label: str, text: str) -> None:
    console.print(Text.assemble((f"{label:<12} ", "bold"), printable(text)), soft_wrap=True)
