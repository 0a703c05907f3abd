"""A task's `image_assets`, as in SWE-bench Multimodal: the issue's images, and binary files that its tests need."""

import asyncio
import contextlib
from pathlib import Path

from ctxagent.agent.issues.image_links import ImageHost
from ctxagent.agent.issues.issue import Issue, with_images
from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.events import ignore
from ctxagent.sandbox.files import File
from ctxagent.store.images import MAX_IMAGE_BYTES, read_image_bytes
from ctxagent.store.task import Task


async def issue_of(task: Task, text: str) -> Issue:
    """Attach the issue's images to its text. Those of the patches would give the answer away."""
    links = tuple(asset.url for asset in task.image_assets.problem_statement)
    return await with_images(Issue(text, image_links=links), [], _fetch, ignore)


async def files_for_tests(task: Task) -> dict[str, File]:
    """Fetch the binary files of both patches, which the official harness puts in place whatever it grades."""
    files = {}
    for asset in [*task.image_assets.test_patch, *task.image_assets.patch]:
        if asset.path:
            try:
                files[asset.path] = File(await _fetch(asset.url))
            except InputError as error:  # The tests would fail without it, through no fault of the patch.
                raise CtxagentError(f"The tests need {asset.path}. {error}") from None
            if len(files[asset.path].data) > MAX_IMAGE_BYTES:
                raise InputError(f"`image_assets`: {asset.url} is over {MAX_IMAGE_BYTES >> 20} MB.")
    return files


async def _fetch(place: str) -> bytes:
    if "://" not in place:
        return await asyncio.to_thread(read_image_bytes, Path(place))
    with contextlib.suppress(InputError):  # One dropped connection should not change a score.
        return await ImageHost().fetch(place)
    return await ImageHost().fetch(place)
