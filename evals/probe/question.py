"""The question as a model is asked it. The probe and the selection loss share it, so that one measures the other."""

from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.common.errors import InputError
from ctxagent.models.chat import Content
from ctxagent.models.prompts import Tokenizer
from ctxagent.store.images import load_image, read_image_bytes
from ctxagent.store.pair import ImagePair, Pair

Letter = Literal["A", "B"]
LETTERS: tuple[Letter, Letter] = ("A", "B")
Message = str | tuple[str | Path, ...]
"""One user message: text, or text and image files in the order in which they are read."""

_CLOSING = "Which {} supports the answer? Reply with one letter, A or B."


class Question(NamedTuple):
    message: Message
    correct: Letter

    @property
    def text(self) -> str:
        return "".join(part for part in parts_of(self.message) if isinstance(part, str))

    @property
    def images(self) -> list[Path]:
        return [part for part in parts_of(self.message) if isinstance(part, Path)]


def parts_of(message: Message) -> tuple[str | Path, ...]:
    return (message,) if isinstance(message, str) else message


def loaded(message: Message) -> Content:
    """Read a message's image files, to give it to a model."""
    if isinstance(message, str):
        return message
    return [load_image(read_image_bytes(part), str(part)) if isinstance(part, Path) else part for part in message]


def ask(pair: Pair, correct: Letter) -> Question:
    """Write the question. The query and answer come first, so that a causal model knows what to look for."""
    first, second = (pair.supporting, pair.near_miss) if correct == "A" else (pair.near_miss, pair.supporting)
    opening = f"Question:\n{pair.query}\n\nAnswer:\n{pair.answer}\n\n"
    if isinstance(pair, ImagePair):
        parts = f"{opening}Image A:", Path(first), "Image B:", Path(second), _CLOSING.format("image")
        return Question(parts, correct)
    return Question(f"{opening}Context A:\n{first}\n\nContext B:\n{second}\n\n{_CLOSING.format('context')}", correct)


async def letter_tokens(tokenizer: Tokenizer) -> dict[Letter, list[int]]:
    """The ids that spell each letter in one token, with or without a leading space."""
    found: dict[Letter, list[int]] = {}
    for letter in LETTERS:
        spellings = [await tokenizer.encode(text) for text in (letter, f" {letter}")]
        found[letter] = sorted({tokens[0][0] for tokens in spellings if len(tokens) == 1})
    if not all(found.values()) or set(found["A"]) & set(found["B"]):
        raise InputError(
            "The model's tokenizer does not spell A and B as one token each, so their logits cannot be compared. "
            "Choose another model."
        )
    return found
