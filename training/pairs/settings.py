"""What mining can be told. `docs/pairs.md` describes each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    resolved: bool = False
    min_relatedness: float = 0.03
    per_run: int = 4
    count: int = 2000
    max_tokens: int = 32_000
    """For the whole question. The paper drops prompts past 32,768, and a chat template needs some of that."""
    tokenizer: str | None = None
    prose: bool = True
    tasks: str | None = None
