"""The images of many tasks, within the registry's limit on pulls and a budget on disk.

Each image that was pulled here has a folder in the state folder, leased while the image is in use. Only those images
are ever removed, whichever process pulled them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from docker import APIClient

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import PullLimitError
from ctxagent.common.files import locked, remove_tree, write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.leases import Lease, lease_existing, lease_temporary, publish
from ctxagent.sandbox.contract import Progress
from ctxagent.sandbox.docker.engine import ENGINE_ERRORS
from ctxagent.sandbox.docker.images import BASE_LABEL, find_image, pull_if_missing
from ctxagent.store.config import SandboxConfig
from ctxagent.store.records import read_record
from ctxagent.store.trajectory import Record

SECONDS_BETWEEN_PULLS = 600
_MOST_WAITS = 37  # Docker Hub counts pulls over six hours.
_RECORD_NAME = "image.json"


class PulledImage(Record):
    version: Literal[1] = 1
    name: str
    id: str
    size: int


class TaskImages:
    def __init__(self, api: APIClient, config: SandboxConfig) -> None:
        self._api = api
        self._config = config
        self._ledger = state_dir("pulled-images", digest_of_value(api.base_url, 16))
        self._pulling = asyncio.Lock()
        self._released = asyncio.Event()
        self._users = 0
        self._used: set[Path] = set()

    @contextlib.asynccontextmanager
    async def using(self, name: str, progress: Progress, *, keep: bool = False) -> AsyncIterator[tuple[str, int]]:
        """Yield an image's id and size. It is not removed meanwhile, and with `keep` it is the user's for good."""
        folder = self._ledger / digest_of_value(name, 24)
        with contextlib.ExitStack() as stack:
            if keep:
                remove_tree(folder)
            elif lease := await asyncio.to_thread(lease_existing, folder):
                stack.callback(lease.release)
            if keep or await asyncio.to_thread(find_image, self._api, name) is not None:
                image = await self._pull(name, progress)  # It may be there only for another platform.
            else:
                async with self._pulling:  # One at a time, since an image's size is known only once it is here.
                    await self._make_room(progress)
                    image = await self._pull(name, progress)
                    stack.callback(_recorded(image, folder).release)
            self._used.add(folder)
            self._users += 1
            try:
                yield image.id, image.size
            finally:
                self._users -= 1
                self._released.set()

    def remove_used(self) -> None:
        """Remove the pulled images that were used through this object, unless someone else is using them."""
        for folder in self._used:
            self._remove(folder)

    async def _pull(self, name: str, progress: Progress) -> PulledImage:
        for waits in range(_MOST_WAITS + 1):
            try:
                image = await asyncio.to_thread(pull_if_missing, self._api, name, self._config.platform, progress)
                break
            except PullLimitError as error:
                if waits == _MOST_WAITS:
                    raise
                progress(f"Waiting for the registry, {waits * SECONDS_BETWEEN_PULLS // 60} minutes so far. {error}")
                await asyncio.sleep(SECONDS_BETWEEN_PULLS)
        return PulledImage(name=name, id=image["Id"], size=image["Size"])

    async def _make_room(self, progress: Progress) -> None:
        """Remove idle images until one more of the largest size would fit. If none is idle, wait for a task to end."""
        while True:
            self._released.clear()
            if await asyncio.to_thread(self._evict) or not self._users:
                return
            progress("Waiting for a task to end, since the images in use fill `sandbox.image_budget_gb`")
            await self._released.wait()

    def _evict(self) -> bool:
        sizes = {}
        for folder in self._ledger.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if image := read_record(PulledImage, folder / _RECORD_NAME):
                    sizes[folder.stat().st_mtime, folder] = image.size
        excess = sum(sizes.values()) + max(sizes.values(), default=0) - self._config.image_budget_gb * 1e9
        for (_, folder), size in sorted(sizes.items()):
            if excess > 0 and self._remove(folder):
                excess -= size
        return excess <= 0

    def _remove(self, folder: Path) -> bool:
        """The environments that were built on an image go first, since they hold on to its layers."""
        try:
            with locked(folder, busy=BlockingIOError()):
                if image := read_record(PulledImage, folder / _RECORD_NAME):
                    built = self._api.images(filters={"label": f"{BASE_LABEL}={image.id}"})
                    for each in sorted(built, key=lambda each: -each["Created"]):
                        for tag in each.get("RepoTags") or [each["Id"]]:
                            self._api.remove_image(tag)
                    # A user who has since put another image under that name keeps it.
                    if (find_image(self._api, image.name) or {}).get("Id") == image.id:
                        self._api.remove_image(image.name)
                remove_tree(folder)
        except (BlockingIOError, FileNotFoundError, *ENGINE_ERRORS):
            return False
        return True


def _recorded(image: PulledImage, folder: Path) -> Lease:
    lease = publish(lease_temporary(), folder) if not folder.exists() else Lease(folder)
    write_atomically(folder / _RECORD_NAME, image.model_dump_json().encode())
    return lease
