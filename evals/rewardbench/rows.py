"""Long-RewardBench's rows: reading them from the official files or ours, and making one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from ctxagent.agent.judge.passages import Text, from_spans, joined, spans_of, whole
from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.common.records import updated
from ctxagent.common.text import one_line
from ctxagent.evals.rows import read_rows
from ctxagent.store.judge_data import Message, Row
from ctxagent.store.judgement import CACHE_NAME

Model = TypeVar("Model", bound=BaseModel)

OFFICIAL = "LCM-Lab/LongRewardBench"

_OFFICIAL_COLUMNS = ("prompt_template", "tasktype", "subtype", "ctx_length_for_length")


class GradedAnswer(NamedTuple):
    """An answer, its grade against the gold one, and the `way` in which it came about."""

    text: Text
    grade: float
    way: str


def find_files(sources: Sequence[str]) -> list[str]:
    """List the files of each source. A folder stands for its JSONL files, one for each task."""
    files = []
    for source in sources:
        folder = _download() if source == OFFICIAL and not Path(source).exists() else Path(source).expanduser()
        inside = sorted(str(path) for path in folder.glob("*.jsonl") if path.name != CACHE_NAME)
        if folder.is_dir() and not inside:
            raise InputError(f"{folder} holds no JSONL file. Give the --out folder of an earlier step, or a file.")
        files += inside or [source]
    return files


def check_out(out: Path, written: str, sources: Sequence[str]) -> None:
    """Refuse an --out that another step uses, since a folder stands for all its JSONL files."""
    if any(Path(file).resolve().parent == out.resolve() for file in sources):
        raise InputError(f"{out} holds the items themselves. Choose another --out.")
    if other := next((path for path in out.glob("*.jsonl") if path.name not in (CACHE_NAME, written)), None):
        raise InputError(f"{out} already holds {other.name}, of another step. Choose another --out.")


def read_items(files: Sequence[str]) -> Iterator[Row]:
    for file in files:
        for place, fields, problem in read_rows(file):
            row = checked(Row, _as_official(fields), place, problem)
            yield updated(row, subset=row.subset or Path(file).stem, id=row.id or place)


def checked(kind: type[Model], fields: dict[str, Any], place: str, problem: str | None) -> Model:
    try:
        if not problem:
            return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name, said = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        problem = "a later release wrote it" if name == "version" else f"`{name}`: {said}" if name else said
    raise InputError(f"{place} is no {kind.__name__.lower()} that can be used ({problem}). Mend or remove it.")


def texts_of(row: Row) -> tuple[Text, list[Text]]:
    """The task and the answers. Where no passage is marked, all of the text counts as critical."""
    strings = [row.prompt, *row.answers]
    task, *answers = map(from_spans, strings, row.critical) if row.critical else map(whole, strings)
    return task, answers


def make_row(task: Text, answers: Sequence[GradedAnswer], *, ranking: bool, length: str, **fields: Any) -> Row:
    """Make an item of `answers`, which are best first. A pair's `subtype` says whether one model wrote both."""
    strings = [joined(answer.text) for answer in answers]
    if ranking:
        fields |= {"tasktype": "BestOfN", "subtype": str(len(answers)), "candidates": strings}
    else:
        fields |= {"chosen": strings[0], "rejected": strings[1]}
    return Row(
        prompt_template=[Message(role="user", content=joined(task))],
        ctx_length_for_length=length,
        grades=[round(answer.grade, 4) for answer in answers],
        ways=[answer.way for answer in answers],
        critical=[spans_of(text) for text in (task, *(answer.text for answer in answers))],
        **fields,
    )


def _as_official(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the columns of other preference sets: a `prompt`, or conversations in `chosen` and `rejected`."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if "ctx_length_for_length" in fields and "version" not in fields:  # Its other columns may share names with ours.
        answers = ("candidates",) if fields.get("tasktype") == "BestOfN" else ("chosen", "rejected")
        fields = {name: fields[name] for name in (*_OFFICIAL_COLUMNS, *answers) if name in fields}
    prompt = fields.get("prompt_template", fields.get("prompt"))
    for side in ("chosen", "rejected"):
        if isinstance(turns := fields.get(side), list) and turns and isinstance(turns[-1], dict):
            prompt, fields[side] = prompt or turns[:-1], turns[-1].get("content")
    if prompt is not None:
        fields["prompt_template"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return fields


def _download() -> Path:
    """Download the official set file by file, since the tasks' files need not have the same columns."""
    hub = optional("huggingface_hub", "swebench")
    try:
        folder = Path(hub.snapshot_download(OFFICIAL, repo_type="dataset", allow_patterns="*.jsonl"))
    except Exception as error:  # It raises a dozen unrelated kinds.
        said = one_line(error, 200)
        raise InputError(f"Could not download {OFFICIAL} ({said}). Give a folder that holds its files.") from None
    return next((file.parent for file in sorted(folder.rglob("LongQA.jsonl"))), folder)
