"""Reading pairs: ours, and the rows that the ContextRL paper released."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.evals.probe.question import Question
from ctxagent.evals.probe.visual_rows import VisualRow, folder_of, image_file
from ctxagent.evals.rows import SourceRow, read_rows
from ctxagent.store.pair import ImagePair, Pair


def read_pairs(source: str) -> Iterator[Pair | Question]:
    """Yield pairs, and released rows as finished questions in one order. A bad row raises InputError.

    The paper's multimodal files mix such rows with plain visual questions, which are passed over.
    """
    if Path(source).expanduser().is_dir():
        raise InputError(f"{source} is a folder. Give a file of pairs, such as the --out of `ctxagent pairs mine`.")
    folder = folder_of(source)
    for row in read_rows(source):
        if row.problem:
            raise InputError(f"{row.place} is not a pair: {row.problem}. Mend or remove it.")
        if "correct_answer" in row.fields:
            yield _released(row)
        elif "images" not in row.fields or "supporting" in row.fields:
            yield pair_of(row, folder)
        elif question := VisualRow(row, folder).selection_question():
            yield question


def pair_of(row: SourceRow, folder: Path) -> Pair:
    try:
        pair = (Pair if row.fields.get("medium") in (None, "text") else ImagePair).model_validate(row.fields)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["loc"] == ("version",) and isinstance(problem["input"], int):
            raise InputError(f"{row.place} has a newer format than this release reads. Upgrade ctxagent.") from None
        name = ".".join(map(str, problem["loc"]))
        raise InputError(f"{row.place} is not a pair (`{name}`: {problem['msg']}). Mend or remove it.") from None
    if not pair.id:
        pair = updated(pair, id=digest_of_value((pair.query, pair.answer, pair.supporting, pair.near_miss), 16))
    return pair.with_paths(lambda name: image_file(name, folder, row.place)) if isinstance(pair, ImagePair) else pair


def _released(row: SourceRow) -> Question:
    text = _prompt_text(row.fields.get("prompt"))
    letter = re.fullmatch(r"\W*([AB])\W*", str(row.fields["correct_answer"]).upper())
    if not text or not letter:
        raise InputError(f"{row.place} needs a `prompt` of text, and A or B as `correct_answer`. Mend or remove it.")
    return Question(text, "A" if letter[1] == "A" else "B")


def _prompt_text(prompt: Any) -> str:
    """Text, or chat messages whose content is text or parts of text. An image cannot be asked, and gives nothing."""
    if isinstance(prompt, dict):
        return _prompt_text(prompt.get("content") or prompt.get("text"))
    if isinstance(prompt, list):
        has_image = any(isinstance(part, dict) and "image" in str(part.get("type")) for part in prompt)
        return "" if has_image else "\n\n".join(filter(None, map(_prompt_text, prompt)))
    return prompt if isinstance(prompt, str) else ""
