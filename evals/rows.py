"""Rows from JSON Lines, JSON, Parquet or a data set on the Hub, one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.common.text import decode_saved_text, one_line, shortened

DATA_SETS = {
    "verified": "SWE-bench/SWE-bench_Verified:test",
    "lite": "SWE-bench/SWE-bench_Lite:test",
    "multimodal": "SWE-bench/SWE-bench_Multimodal:test",
    "swe-gym": "SWE-Gym/SWE-Gym:train",
    "swe-smith": "SWE-bench/SWE-smith:train",
}
MAX_ROW_BYTES = 64 << 20
MAX_JSON_BYTES = 1 << 30


class SourceRow(NamedTuple):
    """One row's `fields`, or the `problem` that kept it from being read. `place` locates it in messages."""

    place: str
    fields: dict[str, Any]
    problem: str | None = None


def read_rows(source: str) -> Iterator[SourceRow]:
    path = Path(source).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return _parquet_rows(path) if is_parquet else _json_rows(path)
    name = DATA_SETS.get(source.lower(), source)
    if path.exists() or not re.fullmatch(r"[\w-]+/[\w.-]+(:\w+)?", name) or re.search(r"\.(jsonl?|parquet)$", name):
        raise InputError(
            f"There is no file {source}. Give a JSONL, JSON or Parquet file, or one of {', '.join(DATA_SETS)}."
        )
    return _hub_rows(name)


def _json_rows(path: Path) -> Iterator[SourceRow]:
    with path.open("rb") as file:
        first = next(filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in _lines(file, path))), b"")
        file.seek(0)
        spans_lines = first.startswith((b"[", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or first == b"{"
        if spans_lines and path.stat().st_size <= MAX_JSON_BYTES:
            text = decode_saved_text(file.read(), str(path))
            try:
                yield from _document_rows(json.loads(text), str(path))
                return
            except ValueError as error:
                if path.suffix == ".json":
                    raise InputError(f"{path} is not valid JSON ({error}). Correct that line.") from None
            lines: Iterator[bytes] = (line.encode() for line in text.split("\n"))
        else:
            lines = _lines(file, path)
        for number, line in enumerate(lines, 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield from _document_rows(json.loads(line), f"{path}, line {number}")
                except (ValueError, RecursionError) as error:
                    yield SourceRow(
                        f"{path}, line {number}", {}, f"it is not valid JSON ({shortened(str(error), 100)})"
                    )


def _lines(file: Any, path: Path) -> Iterator[bytes]:
    while line := file.readline(MAX_ROW_BYTES + 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{path} has a line of over {MAX_ROW_BYTES >> 20} MB. Save it with one row a line.")
        yield line


def _document_rows(document: Any, place: str) -> Iterator[SourceRow]:
    """One row, a list of rows, or rows by their ids."""
    if isinstance(document, dict) and document and all(isinstance(value, dict) for value in document.values()):
        document = [{"instance_id": name, **fields} for name, fields in document.items()]
    for index, item in enumerate(document if isinstance(document, list) else [document], 1):
        where = f"{place}, item {index}" if isinstance(document, list) else place
        yield SourceRow(where, item) if isinstance(item, dict) else SourceRow(where, {}, "it is not a JSON object")


def _parquet_rows(path: Path) -> Iterator[SourceRow]:
    parquet = optional("pyarrow.parquet", "swebench")
    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(batch_size=32) for row in batch.to_pylist())
        yield from (SourceRow(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Download it again.") from None


def _hub_rows(name: str) -> Iterator[SourceRow]:
    """Read a data set on the Hub. `datasets` keeps it on disk, so a second pass is free and memory stays flat."""
    datasets = optional("datasets", "swebench")
    repository, _, split = name.partition(":")
    try:
        splits = datasets.load_dataset(repository)
    except Exception as error:  # It raises a dozen unrelated kinds.
        said = one_line(error, 200)
        raise InputError(
            f"Could not load the data set {repository} ({said}). Check its name, or give a file."
        ) from None
    split = split or ("test" if "test" in splits else next(iter(splits)))
    if split not in splits:
        raise InputError(f"{repository} has no split `{split}`. It has: {', '.join(splits)}.")
    rows = splits[split]
    if "Image(" in repr(rows.features):  # As stored: `datasets` would decode each image, whatever its size.
        rows = (row for batch in rows.with_format("arrow").iter(32) for row in batch.to_pylist())
    yield from (SourceRow(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
