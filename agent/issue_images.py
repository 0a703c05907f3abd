"""Gathering an issue's images. An attachment must be good; a link that is not is left out, and that is recorded."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.image_links import link_name
from ctxagent.agent.issue import Issue
from ctxagent.store.errors import InputError
from ctxagent.store.images import load_image, read_image_bytes
from ctxagent.store.text import encodable
from ctxagent.store.trajectory import Image

MAX_IMAGES = 10
MAX_LINKS_TRIED = 20


def read_attachments(paths: Sequence[Path]) -> list[Image]:
    """Each is known by its file's name: the model has no use for the user's folders."""
    if len(paths) > MAX_IMAGES:
        raise InputError(f"{len(paths)} images are attached, and the limit is {MAX_IMAGES}. Attach fewer.")
    images = [load_image(read_image_bytes(path), str(path)) for path in paths]
    return [image.model_copy(update={"name": encodable(Path(image.name).name)}) for image in images]


async def with_images(
    issue: Issue, attached: list[Image], fetch: Callable[[str], Awaitable[bytes]], listener: Listener
) -> Issue:
    """The attachments come first, and then the issue's `image_links` in their order."""
    links = list(dict.fromkeys(issue.image_links))
    if links:
        listener(Notice("Fetching the issue's images", transient=True))
    fetched = await asyncio.gather(*map(fetch, links[:MAX_LINKS_TRIED]), return_exceptions=True)
    images, missing = list(attached), []
    for link, data in zip(links, fetched, strict=False):
        name = encodable(link_name(link))
        try:
            if isinstance(data, BaseException):
                raise data
            if len(images) == MAX_IMAGES:
                raise InputError(f"{name} is past the limit of {MAX_IMAGES} images.")
            images.append(await asyncio.to_thread(load_image, data, name))
        except InputError as error:
            missing.append(name)
            listener(Notice(f"Warning: an image of the issue is left out. {error} --attach takes a copy of it."))
    if more := len(links) - len(fetched):
        missing.append(f"{more} more")
        listener(Notice(f"Warning: the issue's last {more} images are left out: only {MAX_LINKS_TRIED} are tried."))
    return replace(issue, images=tuple(images), missing_images=tuple(missing))
