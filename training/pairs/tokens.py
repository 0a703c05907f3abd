"""Counting tokens: exactly with a model's tokenizer, or by an estimate that needs none."""

from collections.abc import Callable
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.common.text import one_line
from ctxagent.common.tokens import estimate_tokens

TokenCounter = Callable[[str], int]


def token_counter(tokenizer: str | None) -> TokenCounter:
    """Make a counter from a model's name on Hugging Face, its folder or its `tokenizer.json`. Without one, estimate."""
    if not tokenizer:
        return estimate_tokens
    kind, path = optional("tokenizers", "local").Tokenizer, Path(tokenizer).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        loaded = kind.from_file(str(file)) if path.exists() else kind.from_pretrained(tokenizer)
    except Exception as error:  # It raises plain Exceptions.
        said = one_line(error, 160)
        raise InputError(
            f"Could not load the tokenizer {tokenizer} ({said}). Give a model's name on Hugging Face, or its folder."
        ) from None
    loaded.no_truncation()
    loaded.no_padding()
    return lambda text: len(loaded.encode(text, add_special_tokens=False))
