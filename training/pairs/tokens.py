"""Counting tokens: exactly with a model's tokenizer, or by an estimate that needs none."""

import math
import string
from collections.abc import Callable
from pathlib import Path

from ctxagent.store.errors import InputError
from ctxagent.store.extras import optional
from ctxagent.store.text import shortened

TokenCounter = Callable[[str], int]

_LETTERS = string.ascii_letters.encode()


def estimate_tokens(text: str) -> int:
    """It errs high. Digits, signs and line ends are mostly a token each, which a count of characters misses in code."""
    data = text.encode(errors="replace")
    others = len(data.translate(None, _LETTERS + b" "))
    return math.ceil((len(data) - others - data.count(b" ")) / 4 + others)


def token_counter(tokenizer: str | None) -> TokenCounter:
    """`tokenizer` is a model's name on Hugging Face, its folder, or its `tokenizer.json`."""
    if not tokenizer:
        return estimate_tokens
    kind, path = optional("tokenizers", "local").Tokenizer, Path(tokenizer).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        loaded = kind.from_file(str(file)) if path.exists() else kind.from_pretrained(tokenizer)
    except Exception as error:  # It raises plain Exceptions.
        said = shortened(" ".join(str(error).split()), 160)
        raise InputError(
            f"Could not load the tokenizer {tokenizer} ({said}). Give a model's name on Hugging Face, or its folder."
        ) from None
    loaded.no_truncation()
    loaded.no_padding()
    return lambda text: len(loaded.encode(text, add_special_tokens=False))
