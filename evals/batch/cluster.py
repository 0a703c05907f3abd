"""The same attempts on a Ray cluster. Each one's files come back with its outcome, so no shared disk is needed."""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from ctxagent.common.errors import CtxagentError, InputError, SandboxError
from ctxagent.common.events import ignore
from ctxagent.common.extras import optional
from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.common.text import one_line
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.store.evaluation import Outcome

CPUS_PER_ATTEMPT = 0.5

Files = dict[str, bytes]


class Cluster:
    def __init__(self, ray: Any, job: Job, model: str) -> None:
        self._ray = ray
        self._job = job
        self.model = model
        # The batch does the retrying, as it does for any other failure of the infrastructure.
        options = {"num_cpus": CPUS_PER_ATTEMPT, "max_retries": 0, "scheduling_strategy": "SPREAD"}
        self._remote = ray.remote(**options)(_perform_here)

    async def perform(self, attempt: Attempt, folder: Path) -> Outcome:
        make_private_folder(folder)
        reference = self._remote.remote(self._job, attempt, _read(folder))
        try:
            result: tuple[Outcome, Files] = await reference
        except asyncio.CancelledError:
            self._ray.cancel(reference)
            raise
        except self._ray.exceptions.RayError as error:
            said = one_line(error, 300)
            return attempt.outcome(status="infrastructure", detail=f"The Ray worker failed: {said}")
        _write(folder, result[1])
        return result[0]


@contextlib.asynccontextmanager
async def open_cluster(address: str, job: Job, model: str) -> AsyncIterator[Cluster]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = optional("ray", "ray")
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except ValueError as error:
        raise InputError(f"--ray takes HOST:PORT or `auto`, not {address!r} ({error}).") from None
    except (ConnectionError, RuntimeError) as error:
        said = one_line(error, 200)
        raise SandboxError(f"Could not join Ray at {address} ({said}). Check `ray status`.") from None
    try:
        yield Cluster(ray, job, model)
    finally:
        ray.shutdown()


def _perform_here(job: Job, attempt: Attempt, files: Files) -> tuple[Outcome, Files]:
    async def perform(folder: Path) -> Outcome:
        try:
            async with open_worker(job, ignore) as worker:
                return await worker.perform(attempt, folder)
        except CtxagentError as error:  # Another node may be in better shape.
            return attempt.outcome(status="infrastructure", detail=str(error))

    with tempfile.TemporaryDirectory() as name:
        _write(Path(name), files)
        return asyncio.run(perform(Path(name))), _read(Path(name))


def _read(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _write(folder: Path, files: Files) -> None:
    for name, data in files.items():
        if (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            make_private_folder(path.parent)
            write_atomically(path, data)
