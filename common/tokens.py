"""Counting tokens without a tokenizer."""

import math
import string

CHARS_PER_TOKEN = 3
"""For a budget in characters, where the text is not at hand or is too long to scan at each step."""


def estimate_tokens(text: str) -> int:
    """Estimate a text's tokens, erring high. Digits, signs and line ends count as one each, as they do in code."""
    data = text.encode(errors="replace")
    others = len(data.translate(None, string.ascii_letters.encode() + b" "))
    return math.ceil((len(data) - others - data.count(b" ")) / 4 + others)
