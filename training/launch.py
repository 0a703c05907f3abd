"""Starting the training processes and watching them. `worker.py` is their side.

Training never runs in the command's own process, so that the user is told the cause even when the kernel kills it.
"""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ctxagent.agent.events import Listener
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import CtxagentError, DiskFullError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.models.serving.kept_process import kept_process
from ctxagent.store.config import ModelConfig
from ctxagent.store.training import METRICS_NAME, StepMetrics, TrainingInfo, read_metrics
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.recipe import LaunchConfig, Recipe

OUT_OF_MEMORY = (
    "Memory ran out. Lower `train.max_tokens`, `train.micro_batch` or `rollouts.gpu_share`, turn on "
    "`train.recompute`, or choose a smaller model. --dry-run estimates the need."
)

_log = logging.getLogger(__name__)

_RECIPE_VARIABLE = "CTXAGENT_RECIPE"
_KILLED = 137
_NEARLY_NO_ROOM = 1 << 20
_VARIABLES = {
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONSAFEPATH": "1",  # The working folder may be a project with a module named like one of ours.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10",  # It must kill its workers before it is killed itself.
    # Otherwise glibc gives each large tensor's pages back, and a CPU spends its time faulting them in again.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
}


class Launchable(Protocol):
    """A recipe, for the policy or for a judge."""

    @property
    def model(self) -> ModelConfig: ...

    @property
    def launch(self) -> LaunchConfig: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


@contextlib.contextmanager
def training_run(
    folder: TrainingFolder, info: TrainingInfo, config: LaunchConfig, resume_hint: str | None = None
) -> Iterator[bool]:
    """Claim the folder and record the run in it, and mark the run finished if the block ends well.

    Several machines share the folder, and only the first is given True. After a failure the user is told `resume_hint`,
    or else how to resume this run alone.
    """
    is_first = config.machine_rank == 0
    folder.root.mkdir(parents=True, exist_ok=True)
    with claimed(folder.root) if is_first else contextlib.nullcontext():
        if is_first:
            folder.save(info)
        try:
            yield is_first
        except CtxagentError as error:
            raise CtxagentError(f"{error}\n{resume_hint or folder.resume_hint()} The log is {folder.log}.") from None
        if is_first:
            folder.save(updated(info, finished=True))
            folder.clear_messages()
            (folder.root / COMPLETE_NAME).unlink()


async def launch(
    recipe: Launchable,
    folder: TrainingFolder,
    listener: Listener,
    on_step: Callable[[StepMetrics], None],
    module: str = "ctxagent.training.rl",
) -> None:
    """Run `module` in each training process, and report its progress. Raise with the cause if it fails."""
    folder.clear_messages()
    settings = recipe.model_dump(mode="json")
    settings["model"] |= {"base_url": recipe.model.base_url, "api_key": recipe.model.key or None}
    env = {**_VARIABLES, **os.environ, _RECIPE_VARIABLE: json.dumps(settings)}
    if recipe.launch.processes == 1:  # A lone process that saw several cards would spread over them, which TRL refuses.
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    command = _command(recipe.launch, module, folder)
    _log.debug("Starting %s, with its output in %s", command, folder.log)
    async with kept_process(command, folder.log, env) as process:
        size, status = _metrics_size(folder), ""
        while process.returncode is None:
            await asyncio.sleep(0.25)
            if status != (status := folder.status or "Loading the model"):
                listener(Notice(status, transient=True))
            if size != (size := _metrics_size(folder)):
                for step in read_metrics(folder.root)[-1:]:
                    on_step(step)
    _log.debug("Training ended with exit code %s", process.returncode)
    if process.returncode:
        raise CtxagentError(folder.failure or _sudden_death(process.returncode, folder))


def received_recipe(kind: type[Any] = Recipe) -> Any:
    """Take the recipe out of the environment. It may hold the key, so no program started later inherits it."""
    return kind.model_validate_json(os.environ.pop(_RECIPE_VARIABLE))


def _command(config: LaunchConfig, module: str, folder: TrainingFolder) -> list[str]:
    program = ["-m", module, str(folder.root)]
    if config.world_size == 1:
        return [sys.executable, *program]
    host, _, port = (config.address or "").rpartition(":")
    several = [f"--nnodes={config.machines}", f"--node-rank={config.machine_rank}"]
    place = [*several, f"--master-addr={host}", f"--master-port={port}"] if host else ["--standalone"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={config.processes}"]
    return [*launcher, *place, *program]


def _metrics_size(folder: TrainingFolder) -> int:
    with contextlib.suppress(FileNotFoundError):
        return (folder.root / METRICS_NAME).stat().st_size
    return 0


def _sudden_death(exit_code: int, folder: TrainingFolder) -> str:
    if shutil.disk_usage(folder.root).free < _NEARLY_NO_ROOM:  # Then it could not write down its cause.
        return str(DiskFullError(str(folder.root)))
    if exit_code == _KILLED or b"SIGKILL" in folder.log.read_bytes()[-2000:]:
        return f"The training process was killed, most likely by the kernel. If so: {OUT_OF_MEMORY}"
    return f"The training process ended with exit code {exit_code}."
