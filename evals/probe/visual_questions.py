"""Reading visual questions: ours, the supporting side of image pairs, and the usual layouts of the Hub."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.common.text import encodable, shortened
from ctxagent.evals.probe.pair_file import pair_of
from ctxagent.evals.probe.visual_rows import VisualRow, folder_of
from ctxagent.evals.rows import SourceRow, read_rows
from ctxagent.store.pair import ImagePair, Split, VisualQuestion
from ctxagent.store.records import is_newer

_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testmini": "test"}
_SPLITS |= dict.fromkeys(("dev", "val", "valid", "validation"), "dev")
_BENCHMARKS = re.compile(
    r"math[-_]?(vista|verse|vision)|mmmu|vstar|mmstar|\bblink\b|scienceqa|phyx|olympiadbench|mme[-_]?realworld",
    re.IGNORECASE,
)


def read_visual_questions(source: str, left_out: Counter[str] | None = None) -> Iterator[VisualQuestion]:
    """Yield questions about one image, and count other rows in `left_out`. A bad row raises InputError."""
    left_out = Counter() if left_out is None else left_out
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{source} is a folder. Give a JSONL, JSON or Parquet file of questions about images.")
    if re.fullmatch(r"[\w-]+/[\w.-]+", source) and not path.exists() and not re.search(r"\.(jsonl?|parquet)$", source):
        source += ":train"  # Else a test split would be chosen first.
    folder, named = folder_of(source), _split_in(path.stem if path.exists() else source.partition(":")[2])
    is_benchmark = bool(_BENCHMARKS.search("/".join(path.absolute().parts[-3:]) if path.exists() else source))
    for row in read_rows(source):
        if row.problem:
            raise InputError(f"{row.place} is not a question: {row.problem}. Mend or remove it.")
        if (own := row.fields.get("split")) and not named and not _split_in(str(own)):
            raise InputError(f"{row.place} has the split `{shortened(str(own), 40)}`. Make it train, dev or test.")
        for question in _questions(row, folder, left_out):
            split = question.split or named
            evaluation = question.evaluation or (is_benchmark and split != "train")
            yield updated(question, split=split, evaluation=evaluation) if named or is_benchmark else question


def _questions(row: SourceRow, folder: Path, left_out: Counter[str]) -> Iterator[VisualQuestion]:
    fields, visual = row.fields, VisualRow(row, folder)
    if "supporting" in fields and isinstance(pair := pair_of(row, folder), ImagePair):
        shared = pair.model_dump(include={"id", "kind", "answer", "split", "evaluation"})
        yield VisualQuestion(image=pair.supporting, question=pair.query, **shared)
        return
    if is_newer(fields) and "question" in fields:
        raise InputError(f"{row.place} has a newer format than this release reads. Upgrade ctxagent.")
    if len(visual.images) != 1:
        if not visual.is_selection:
            left_out[f"questions with {'several images' if visual.images else 'no image'}"] += 1
        return
    exchanges = list(visual.exchanges())
    if not exchanges:
        left_out["questions with no text, no answer, or an answer that is none of their choices"] += 1
        return
    (image,), also = visual.files(), fields.get("also")
    for question, (answer, *others) in exchanges:
        digest = digest_of_value((image.name, question, answer), 16)
        yield VisualQuestion(
            id=encodable(str(fields.get("id") or digest)) if len(exchanges) == 1 else digest,
            kind=encodable(str(fields.get("kind") or "question")),
            image=str(image),
            question=encodable(question),
            answer=encodable(answer),
            also=tuple(encodable(str(each)) for each in (also if isinstance(also, list) else others)),
            split=_split_in(str(fields.get("split") or "")),
            evaluation=fields.get("evaluation") is True,
        )


@lru_cache
def _split_in(name: str) -> Split | None:
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), None)
