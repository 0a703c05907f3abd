"""The columns under which data sets keep an image, a question and its answer."""

import ast
import base64
import binascii
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.common.home import state_dir
from ctxagent.common.text import shortened
from ctxagent.evals.probe.question import Question
from ctxagent.evals.rows import SourceRow
from ctxagent.store.images import keep_image

# In each, the first that a row fills is taken.
_IMAGES = ("decoded_image", "images", "image", "file_name")
_QUESTIONS = ("question", "problem", "prompt", "query")
_ANSWERS = ("answer", "multiple_choice_answer", "answers", "label", "ground_truth", "reward_model", "solution")
_CHOICES = ("choices", "options")

_ENOUGH_VOTES = 3  # As in the VQA metric, where three of ten people make an answer right.
_PLACEHOLDER = re.compile(r"<image(?: \d)?>")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_RELEASED_CLOSING = "\nOutput A or B directly."  # The paper's loader adds it to each selection row.


def folder_of(source: str) -> Path:
    return Path(os.path.abspath(Path(source).expanduser())).parent


def image_file(value: Any, folder: Path, place: str) -> Path:
    """Find the file of a path, bytes, a data URL or the Hub's {bytes, path}. Bytes go to the state folder."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("image")
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise InputError(f"{place} has an image that is not valid base64. Mend or remove it.") from None
    if isinstance(value, bytes):
        return keep_image(value, state_dir("images"))
    if not isinstance(value, str) or "://" in value:
        raise InputError(f"{place} has an image that is neither a file nor bytes. Download it, and give its path.")
    # The second spelling is for a file that was saved on Windows.
    for spelling in (value, value.replace("\\", "/")):
        if os.path.isfile(path := folder / spelling):
            return path
    raise InputError(
        f"{place} names the image {shortened(value, 200)}, which is not in {folder}. Keep the images with their file."
    )


@dataclass(frozen=True)
class VisualRow:
    row: SourceRow
    folder: Path

    @cached_property
    def images(self) -> list[Any]:
        found = self._first(_IMAGES) or [self.row.fields.get(f"image_{number}") for number in range(1, 8)]
        return [image for image in found if image] if isinstance(found, list) else [found]

    def files(self) -> list[Path]:
        return [image_file(image, self.folder, self.row.place) for image in self.images]

    @property
    def is_selection(self) -> bool:
        """Whether the row asks which image supports an answer, by the rule of the paper's loader."""
        return len(self.images) > 1 and self._first(_ANSWERS) in ("A", "B")

    def selection_question(self) -> Question | None:
        if not self.is_selection:
            return None
        texts = _PLACEHOLDER.split(_text(self._first(_QUESTIONS)) + _RELEASED_CLOSING)
        if len(texts) != len(self.images) + 1:
            raise InputError(f"{self.row.place} needs one <image> in its prompt for each image. Mend or remove it.")
        parts = [part for both in zip(texts, self.files(), strict=False) for part in both] + texts[-1:]
        return Question(tuple(part for part in parts if part), "A" if self._first(_ANSWERS) == "A" else "B")

    def exchanges(self) -> Iterator[tuple[str, list[str]]]:
        """Each question with its right answers, the best first. Choices join the question, and a letter answers it."""
        fields = self.row.fields
        asked = [(self._first(_QUESTIONS), self._first(_ANSWERS))]
        if isinstance(texts := fields.get("texts"), list):
            asked = [(each.get("user"), each.get("assistant")) for each in texts if isinstance(each, dict)]
        elif not asked[0][0] and isinstance(turns := fields.get("conversations") or fields.get("messages"), list):
            turns = _without_system(turns)
            asked = [(_text(turns[:1]), _text(turns[1:2]))]  # A later turn may lean on this one.
        for question, answer in asked:
            text, answers = _PLACEHOLDER.sub("", _text(question)).strip(), _answers(answer)
            choices = _choices(self._first(_CHOICES))
            if text and answers and (exchange := _with_choices(text, answers, choices, isinstance(answer, int))):
                yield exchange

    def _first(self, names: tuple[str, ...]) -> Any:
        for name in names:
            if (value := self.row.fields.get(name)) or value == 0:
                return value
        return None


def _without_system(turns: list[Any]) -> list[Any]:
    return [turn for turn in turns if not isinstance(turn, dict) or turn.get("role", turn.get("from")) != "system"]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text") or value.get("value"))
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, _without_system(value))))
    return value if isinstance(value, str) else ""


def _answers(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _answers(value.get("ground_truth", value.get("answer")))
    if isinstance(value, list):
        votes = Counter(each for item in value for each in _answers(item)).most_common()
        return [answer for answer, count in votes if count >= min(_ENOUGH_VOTES, votes[0][1])]
    text = "" if value is None else str(value)
    text = tagged[1] if (tagged := _TAGGED.search(text)) else text
    return list(filter(None, [(last_boxed(text) or text).strip()]))


def last_boxed(text: str) -> str:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if opening else ""):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return rest[: brace.start()]
    return ""


def _choices(value: Any) -> list[str]:
    if isinstance(value, str):  # MMMU prints its list.
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return []
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str) if value[key] is not None]
    return [str(each) for each in value] if isinstance(value, list) and len(value) <= len(ascii_uppercase) else []


def _with_choices(
    question: str, answers: list[str], choices: list[str], is_index: bool
) -> tuple[str, list[str]] | None:
    """List the choices under the question, with a letter as its answer. None if the answer is no choice."""
    if not choices:
        return question, answers
    letters, numbers = list(ascii_uppercase[: len(choices)]), list(map(str, range(len(choices))))
    texts, answer = [choice.casefold().strip() for choice in choices], answers[0]
    by_letter, by_text = (letters, answer.strip("(). ")), (texts, answer.casefold())
    for spellings, given in [(numbers, answer), by_text] if is_index else [by_letter, by_text, (numbers, answer)]:
        if given in spellings:
            listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
            right = spellings.index(given)
            return question + listed, [letters[right], choices[right]]
    return None
