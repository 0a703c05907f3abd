"""Runs that no hidden test graded, and that someone chose as worth imitating. `docs/training.md` describes the file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ctxagent.store.errors import InputError
from ctxagent.store.home import make_private_folder, write_atomically
from ctxagent.store.text import decode_saved_text
from ctxagent.store.trajectory import Record

CHOSEN_NAME = "chosen.jsonl"


class Chosen(Record):
    """`run` is its folder, absolute or from the file's own. `by` is `feedback`, or the name of a judge's model."""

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
