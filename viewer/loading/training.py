"""A training run, and the ledger and policies of any state folder, less the records that are damaged."""

from dataclasses import replace
from pathlib import Path

from ctxagent.common.redaction.redactor import redact_values
from ctxagent.store.night import Night
from ctxagent.store.policy import Lineage, Promotions
from ctxagent.store.records import R, read_record
from ctxagent.store.registry import LINEAGE_NAME
from ctxagent.store.training import INFO_NAME, METRICS_NAME, read_info, read_metrics
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.loading.settings import dotted
from ctxagent.viewer.records import Link, NightlyView, TrainingView


def read_training(folder: Path, batches: list[Link], scope: Scope) -> TrainingView:
    view, metrics = TrainingView(scope.item(folder), batches=batches), folder / METRICS_NAME
    try:
        if scope.has_file(metrics):
            view = replace(view, steps=scope.cached("metrics", [metrics], lambda: read_metrics(folder)))
        if scope.has_file(folder / INFO_NAME) and (info := read_info(folder)):
            view = replace(view, settings=dict(dotted(redact_values(info.recipe))), counts=info.counts)
            return replace(view, state="finished" if info.finished else "unfinished")
    except UNREADABLE as error:
        return replace(view, state="damaged", problem=describe(error))
    return view


def read_nightly(folder: Path, batches: list[Link], scope: Scope) -> NightlyView:
    problems: list[str] = []

    def read(kind: type[R], pattern: str) -> list[R]:
        records: list[R] = []
        for path in filter(scope.has_file, sorted(folder.parent.glob(pattern))):
            try:
                records += filter(None, [read_record(kind, path)])
            except UNREADABLE as error:
                problems.append(describe(error))
        return records

    nights = sorted(read(Night, f"{folder.name}/ledger/[0-9]*.json"), key=lambda night: night.number)
    served = [each.current.policy for each in read(Promotions, "policies/promotions.json") if each.current]
    pruned = [path.parent.name for path in folder.parent.glob("policies/v*/pruned")]
    states = dict.fromkeys(pruned, "pruned") | dict.fromkeys(served, "served")
    versions = sorted(read(Lineage, f"policies/v[0-9]*/{LINEAGE_NAME}"), key=lambda each: (len(each.id), each.id))
    policies = [(each, states.get(each.id, "")) for each in versions]
    return NightlyView(scope.item(folder), nights, policies, batches, problems)
