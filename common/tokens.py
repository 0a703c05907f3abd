"""Counting tokens without a tokenizer."""

import math
import string

CHARS_PER_TOKEN = 3
"""For a budget in characters, where the text is not at hand or is too long to scan at each step."""


def estimate_tokens(text: str) -> int:
    """It errs high. Digits, signs and line ends are mostly a token each, which a count of characters misses in code."""
    data = text.encode(errors="replace")
    others = len(data.translate(None, string.ascii_letters.encode() + b" "))
    return math.ceil((len(data) - others - data.count(b" ")) / 4 + others)
