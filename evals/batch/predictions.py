"""Predictions in SWE-bench's format."""

from dataclasses import dataclass, field

from ctxagent.common.errors import InputError
from ctxagent.evals.rows import read_rows
from ctxagent.store.evaluation import Outcome


@dataclass
class Predictions:
    model: str = "predictions"
    patches: dict[str, str] = field(default_factory=dict)
    problems: list[Outcome] = field(default_factory=list)


def read_predictions(source: str) -> Predictions:
    read = Predictions()
    for place, fields, problem in read_rows(source):
        name, patch = str(fields.get("instance_id") or ""), fields.get("model_patch", ...)
        if not problem and not name:
            problem = "`instance_id` is missing"
        if not problem and not isinstance(patch, str | None):
            problem = "`model_patch` must be a diff, or null"
        if problem:
            read.problems.append(Outcome(instance_id=name or place, status="malformed", detail=f"{place}: {problem}."))
        elif name in read.patches:
            detail = f"{place} is a second prediction for this task, and is left out."
            read.problems.append(Outcome(instance_id=name, status="duplicate_id", detail=detail))
        else:
            read.patches[name] = patch or ""
            read.model = str(fields.get("model_name_or_path") or read.model)
    if not read.patches:
        raise InputError(f"{source} holds no prediction. {''.join(p.detail for p in read.problems[:1])}".strip())
    return read
