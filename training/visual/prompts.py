"""Prompts whose images stay on disk until they are used, so that a large data set takes little memory."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ctxagent.agent.policies.token_policy import LocalTokenizer
from ctxagent.agent.policies.token_prompt import Prompt, PromptBuilder
from ctxagent.evals.selection.question import Message, parts_of
from ctxagent.store.errors import InputError
from ctxagent.store.images import LONGEST_SIDE_SHOWN, MOST_PIXELS_SHOWN, load_image, read_image_bytes
from ctxagent.store.trajectory import Image

if TYPE_CHECKING:
    from ctxagent.agent.policies.image_tokens import ImageTokens

_PLACE = -1
_UNREAD = Image(media_type="", base64="", width=0, height=0)
_IMAGES_CACHED = 256


class Outlines:
    """An outline is a prompt's ids, with one negative id in the place of each image."""

    def __init__(self, prompts: PromptBuilder, tokens: "ImageTokens | None") -> None:
        self._prompts = prompts
        self._tokens = tokens

    @classmethod
    async def create(cls, tokenizer: Any, template_options: dict[str, Any], tokens: "ImageTokens | None") -> Self:
        return cls(await PromptBuilder.create(LocalTokenizer(tokenizer, template_options), lambda _: [_PLACE]), tokens)

    async def of(self, message: Message) -> list[int]:
        if isinstance(message, str):
            return await self._prompts.single(message)
        if not self._tokens:
            raise InputError(
                "These pairs hold images, and this recipe trains on text. Use --preset cpu-vl, qwen2.5-vl or qwen3-vl."
            )
        return await self._prompts.single([part if isinstance(part, str) else _UNREAD for part in parts_of(message)])

    def fits(self, outline: Sequence[int], files: Sequence[Path], limit: int) -> bool:
        """The images are read only if the largest that can be shown would not fit."""
        if files and self._tokens and len(outline) + len(files) * _most_tokens(self._tokens) > limit:
            outline = opened(outline, files, self._tokens).ids
        return len(outline) <= limit


def opened(outline: Sequence[int], files: Sequence[Path], tokens: "ImageTokens | None") -> Prompt:
    if not tokens or not files:
        return Prompt(list(outline), 0)
    images = tuple(map(_read, files))
    own = map(tokens.ids, images)
    return Prompt([each for token in outline for each in (next(own) if token == _PLACE else [token])], 0, images)


@lru_cache(_IMAGES_CACHED)
def _read(path: Path) -> Image:
    return load_image(read_image_bytes(path), str(path))


def _most_tokens(tokens: "ImageTokens") -> int:
    side, short = int(MOST_PIXELS_SHOWN**0.5), MOST_PIXELS_SHOWN // LONGEST_SIDE_SHOWN
    return int(1.1 * max(len(tokens.layout(*size).ids) for size in ((side, side), (LONGEST_SIDE_SHOWN, short))))
