"""Picking the kind of sandbox, and clearing their caches. There is no unsandboxed kind."""

import contextlib
from dataclasses import dataclass

from ctxagent.common.errors import InputError, SandboxError
from ctxagent.common.files import size_on_disk
from ctxagent.common.home import state_dir
from ctxagent.common.leases import evict, sweep_temporary
from ctxagent.sandbox.bubblewrap.backend import Bubblewrap
from ctxagent.sandbox.contract import Backend
from ctxagent.store.config import SandboxConfig


def open_backend(config: SandboxConfig, image: str | None = None) -> Backend:
    """Open the configured kind of sandbox, after sweeping up what killed runs left."""
    sweep_temporary()
    docker_only = "--image" if image else "--platform" if config.platform else None
    if config.kind == "bubblewrap":
        if docker_only:
            raise InputError(f"{docker_only} needs Docker. Use --sandbox docker, or drop it and use --setup.")
        return Bubblewrap(config)

    from ctxagent.sandbox.docker.backend import Docker  # The SDK is slow to import.

    try:
        return Docker(config)
    except SandboxError as no_docker:
        if config.kind == "docker":
            raise
        if docker_only:
            raise SandboxError(f"{docker_only} needs Docker. {no_docker}") from None
        try:
            return Bubblewrap(config)
        except SandboxError as no_bubblewrap:
            raise SandboxError(f"No sandbox is available; one of two will do.\n{no_docker}\n{no_bubblewrap}") from None


@dataclass(frozen=True)
class Freed:
    bytes: int
    containers: int
    images: int


def clean(config: SandboxConfig) -> Freed:
    """Free the caches and what crashed runs left. Runs' own results are never touched, nor anything in use."""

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
