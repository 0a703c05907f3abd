"""Finding the engine, and clearing away what crashed runs left on it."""

import contextlib
import math
import os
import socket
from collections.abc import Iterator

import docker
import requests
import urllib3
from docker import APIClient
from docker.errors import DockerException

from ctxagent.common.digests import digest
from ctxagent.common.errors import DiskFullError, SandboxError
from ctxagent.common.home import home, state_dir

IMAGE_REPOSITORY = "ctxagent-env"
OWNER_LABEL = "ctxagent.owner"
LEASE_LABEL = "ctxagent.lease"
# The SDK reads streamed answers straight from urllib3, whose errors requests then does not wrap.
ENGINE_ERRORS = (DockerException, requests.RequestException, urllib3.exceptions.HTTPError, OSError)


def connect(patience: float) -> APIClient:
    """The engine of DOCKER_HOST or of the current context; failing the default one, Podman's socket."""
    addresses: list[str | None] = [None]
    if not os.environ.get("DOCKER_HOST") and not os.environ.get("DOCKER_CONTEXT"):
        sockets = [f"{os.environ.get('XDG_RUNTIME_DIR', '/run')}/podman/podman.sock", "/run/podman/podman.sock"]
        addresses += [f"unix://{path}" for path in sockets if os.path.exists(path)]
    problems = []
    for address in addresses:
        try:
            # Either way the client asks the engine for its version.
            api = APIClient(address, timeout=10) if address else docker.from_env(timeout=10, use_ssh_client=True).api
        except (*ENGINE_ERRORS, ImportError) as error:
            problems.append(str(error))
            continue
        api.timeout = math.ceil(patience)
        return api
    cure = "Install and start Docker or Podman, or check DOCKER_HOST and `docker context ls`."
    if "Permission denied" in problems[0]:
        cure = "You may not use its socket: join the `docker` group."
    elif "paramiko" in problems[0]:
        cure = "An ssh:// engine needs `pip install 'docker[ssh]'`."
    raise SandboxError(f"No Docker engine answers. {cure}")


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except ENGINE_ERRORS as error:
        said = str(getattr(error, "explanation", None) or error)
        if "no space left" in said.lower():
            raise DiskFullError("the Docker engine's") from None
        raise SandboxError(f"Docker could not {doing}: {said}. Run `ctxagent doctor`.") from None


def owner() -> str:
    """Several users and machines may share an engine. Each sweeps only its own."""
    return digest(f"{socket.gethostname()}:{home()}", 16)


def sweep_containers(api: APIClient) -> int:
    """Remove our containers whose lease is gone. Call `sweep_temporary` first."""
    ours = api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner()}"})
    orphans = [found for found in ours if not (state_dir("work") / found["Labels"][LEASE_LABEL]).exists()]
    for orphan in orphans:
        with contextlib.suppress(*ENGINE_ERRORS):
            api.remove_container(orphan["Id"], force=True, v=True)
    return len(orphans)


def remove_images(api: APIClient) -> int:
    """Remove the cached environments that we built and that no container uses."""
    removed = 0
    for image in api.images(filters={"label": f"{OWNER_LABEL}={owner()}"}):
        for tag in image.get("RepoTags") or []:
            if IMAGE_REPOSITORY in tag:
                with contextlib.suppress(*ENGINE_ERRORS):
                    api.remove_image(tag)
                    removed += 1
    return removed
