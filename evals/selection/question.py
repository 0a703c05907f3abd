"""The question as a model is asked it. The probe and the selection loss share it, so that one measures the other."""

from typing import Literal, NamedTuple

from ctxagent.agent.policies.token_prompt import Tokenizer
from ctxagent.store.errors import InputError
from ctxagent.store.pair import Pair

Letter = Literal["A", "B"]
LETTERS: tuple[Letter, Letter] = ("A", "B")


class Question(NamedTuple):
    """`text` is the one user message."""

    text: str
    correct: Letter


def ask(pair: Pair, correct: Letter) -> Question:
    """The query and answer come first, so that a causal model knows what to look for as it reads the contexts."""
    first, second = (pair.supporting, pair.near_miss) if correct == "A" else (pair.near_miss, pair.supporting)
    parts = (
        f"Question:\n{pair.query}",
        f"Answer:\n{pair.answer}",
        f"Context A:\n{first}",
        f"Context B:\n{second}",
        "Which context supports the answer? Reply with one letter, A or B.",
    )
    return Question("\n\n".join(parts), correct)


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
