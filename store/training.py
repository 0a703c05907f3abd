"""What a training run stores beside the model. `docs/guides/training.md` describes it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.files import AppendLog, make_private_folder, write_atomically
from ctxagent.common.text import decode_saved_text
from ctxagent.store.records import is_newer
from ctxagent.store.trajectory import Record

INFO_NAME = "training.json"
METRICS_NAME = "metrics.jsonl"

Stage = Literal["sft", "letters", "rl", "logo", "scalar"]

CHOSEN_NAME = "chosen.jsonl"


class TrainingInfo(Record):
    """`recipe` holds the settings that decide the result, and `data` a digest of what is trained on."""

    version: Literal[1] = 1
    ctxagent: str
    recipe: dict[str, Any]
    data: str
    counts: dict[str, int]
    finished: bool = False


class StepMetrics(Record):
    """One optimiser step, of `steps` in its stage."""

    version: Literal[1] = 1
    stage: Stage
    step: int
    steps: int
    seconds: float
    values: dict[str, float]


def read_info(folder: Path) -> TrainingInfo | None:
    try:
        return TrainingInfo.model_validate_json((folder / INFO_NAME).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(
            f"{folder / INFO_NAME} cannot be read by this release. Upgrade ctxagent, or choose another --out."
        ) from None


def read_metrics(folder: Path) -> list[StepMetrics]:
    """Read each step's metrics. A step that ran again after a resume replaces the first, and all that followed it."""
    steps: list[StepMetrics] = []
    path = folder / METRICS_NAME
    for _, fields in AppendLog(path).read():
        if is_newer(fields):
            raise InputError(f"{path} has a newer format than this release reads. Upgrade ctxagent.")
        try:
            step = StepMetrics.model_validate(fields)
        except ValidationError:  # A damaged line costs one point of a curve.
            continue
        while steps and steps[-1].stage == step.stage and steps[-1].step >= step.step:
            steps.pop()
        steps.append(step)
    return steps


def append_metrics(folder: Path, step: StepMetrics) -> None:
    AppendLog(folder / METRICS_NAME).append(step.model_dump_json())


class Chosen(Record):
    """A run that no hidden test graded, and that someone chose as worth imitating.

    `run` is its folder, absolute or from the file's own. `by` is `feedback`, or the name of a judge's model.
    """

    version: Literal[1] = 1
    run: str
    by: str
    reason: str = ""
    task: str = ""
    repo: str = ""


def write_chosen(folder: Path, runs: Iterable[Chosen]) -> None:
    make_private_folder(folder)
    write_atomically(folder / CHOSEN_NAME, "".join(run.model_dump_json() + "\n" for run in runs).encode())


def read_chosen(folder: Path) -> list[Chosen]:
    path, runs = folder / CHOSEN_NAME, []
    for number, line in enumerate(decode_saved_text(path.read_bytes(), str(path)).split("\n"), 1):
        try:
            runs += [Chosen.model_validate_json(line)] if line.strip() else []
        except ValidationError:
            raise InputError(
                f"{path}, line {number}, cannot be read by this release. Mend or remove it, or upgrade ctxagent."
            ) from None
    return runs
