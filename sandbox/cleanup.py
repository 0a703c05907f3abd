"""Freeing caches and what crashed runs left behind. Runs' own results are never touched, nor anything in use."""

import contextlib
from dataclasses import dataclass

from ctxagent.store.config import SandboxConfig
from ctxagent.store.errors import SandboxError
from ctxagent.store.home import size_on_disk, state_dir
from ctxagent.store.leases import evict, sweep_temporary


@dataclass(frozen=True)
class Freed:
    bytes: int
    containers: int
    images: int


def clean(config: SandboxConfig) -> Freed:
    def used() -> int:
        return size_on_disk(state_dir("cache")) + size_on_disk(state_dir("work"))

    before = used()
    sweep_temporary()
    for cache in state_dir("cache").iterdir():
        evict(cache, keep=0)
    containers = images = 0
    if config.kind != "bubblewrap":
        from ctxagent.sandbox.docker.backend import Docker  # The SDK is slow to import.
        from ctxagent.sandbox.docker.engine import remove_images

        with contextlib.suppress(SandboxError), contextlib.closing(Docker(config)) as docker:
            containers, images = docker.swept, remove_images(docker.api)
    return Freed(max(0, before - used()), containers, images)
