"""Picking the kind of sandbox. There is no unsandboxed kind."""

from ctxagent.sandbox.bubblewrap.backend import Bubblewrap
from ctxagent.sandbox.contract import Backend
from ctxagent.store.config import SandboxConfig
from ctxagent.store.errors import InputError, SandboxError
from ctxagent.store.leases import sweep_temporary


def open_backend(config: SandboxConfig, image: str | None = None) -> Backend:
    """Also sweeps up after runs that were killed."""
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
