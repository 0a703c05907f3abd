"""A vLLM server that ctxagent starts and stops itself."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import httpx
from pydantic import BaseModel, SecretStr, ValidationError

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, Notify, ignore
from ctxagent.common.extras import install_command
from ctxagent.common.files import locked, write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.records import updated
from ctxagent.models.adapters import base_of, read_adapter, servable_rank
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.serving.kept_process import kept_process
from ctxagent.models.serving.promoted import adapters_in_service, keep_in_sync
from ctxagent.store.config import Config, ModelConfig, ServeConfig
from ctxagent.store.registry import Registry

DEFAULT_GPU_MODEL = "ornith-ai/Ornith-1.5-9B"
DEFAULT_MODEL_ARGUMENTS = [
    "--reasoning-parser",
    "qwen3",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "qwen3_xml",
    "--override-generation-config",
    json.dumps({"temperature": 0.6, "top_p": 0.95, "top_k": 20}),  # What its maker advises for coding.
]
DEFAULT_MODEL_MEMORY_MB = 23_000
# A model with linear attention needs a cache block for each, and vLLM refuses to start if they do not fit.
MOST_SEQUENCES = 64


class ManagedServer(BaseModel):
    """Where the server is and what it serves. `ctxagent serve` stores this as `server.json`."""

    version: Literal[1] = 1
    base_url: str
    model: str
    api_key: str
    base: str = ""
    takes_adapters: bool = False
    gpus: list[int] = []
    gpu_share: float | None = None

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """Point the user's settings at this server."""
        return updated(config, base_url=self.base_url, name=config.name or self.model, api_key=SecretStr(self.api_key))


def vllm_program() -> str | None:
    return shutil.which("vllm", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def running_server() -> ManagedServer | None:
    """Find the server of a `ctxagent serve` that is still alive, and so holds the lock on its address."""
    try:
        with locked(_address_file(), shared=True, busy=BlockingIOError()):
            return None
    except FileNotFoundError:
        return None
    except BlockingIOError:
        with contextlib.suppress(FileNotFoundError, ValidationError):
            return ManagedServer.model_validate_json(_address_file().read_bytes())
        return None


async def serve(config: Config, listener: Notify) -> None:
    """Keep a server up until cancelled, where `solve` finds it, and with the promoted policy loaded."""
    if other := running_server():
        raise InputError(f"`ctxagent serve` is already serving {other.model} at {other.base_url}. Stop that one first.")
    if not config.model.name and (promoted := Registry().promotions().current):
        base = Registry().lineage(promoted.policy).base
        config = updated(config, model=updated(config.model, name=base))
    async with (
        managed_server(config, listener, takes_adapters=config.serve.lora_rank > 0) as (server, process),
        Endpoint(server.applied_to(config.model), ignore) as endpoint,
    ):
        write_atomically(_address_file(), server.model_dump_json().encode(), mode=0o600)
        with locked(_address_file()):
            listener(Notice(f"Serving {server.model} at {server.base_url}. Its key is in {_address_file()}."))
            listener(Notice("`ctxagent solve` uses it when no endpoint is given. Ctrl-C stops it."))
            keeper = asyncio.create_task(
                keep_in_sync(endpoint, config.serve.retire_after, listener, server.base)
                if server.takes_adapters
                else asyncio.sleep(0)
            )
            try:
                await process.wait()
            finally:
                keeper.cancel()
                _address_file().unlink(missing_ok=True)
    raise ModelError(f"vLLM stopped by itself. Its log is in {state_dir('logs')}.")


@contextlib.asynccontextmanager
async def managed_server(
    config: Config, listener: Notify, *, takes_adapters: bool = False
) -> AsyncIterator[tuple[ManagedServer, asyncio.subprocess.Process]]:
    """Start vLLM, wait until it answers, and stop it at the end."""
    program = vllm_program()
    if program is None:
        raise InputError(f"vLLM is not installed. Install the `gpu` extra: {install_command('gpu')}")
    port = _free_port(config.serve.port)
    model = config.model.name or DEFAULT_GPU_MODEL
    key = os.environ.get("VLLM_API_KEY")
    if config.serve.host != "127.0.0.1" and not key:
        raise InputError("A server that other machines can reach needs a key that they know. Set VLLM_API_KEY.")
    server = ManagedServer(
        base_url=f"http://127.0.0.1:{port}/v1",
        model=model,
        api_key=key or secrets.token_urlsafe(24),
        base=base_of(model),
        takes_adapters=takes_adapters,
        gpus=config.serve.gpus,
        gpu_share=config.serve.gpu_share,
    )
    log = state_dir("logs") / f"vllm-{port}.log"
    listener(Notice(f"Starting vLLM with {model}. The first start downloads the model. Its log: {log}"))
    log.unlink(missing_ok=True)
    # FlashInfer's sampler is compiled at the first start, which fails without the CUDA toolkit.
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0", **os.environ, "VLLM_API_KEY": server.api_key}
    if takes_adapters:
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("for_vllm")), env.get("PYTHONPATH")]))
        env |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "PYTHONPATH": path}
    if config.serve.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, config.serve.gpus))
    arguments = await asyncio.to_thread(_arguments, config, server, port)
    async with kept_process([program, *arguments], log, env) as process:
        await _wait_until_ready(server, process, log, config.serve.start_timeout, listener)
        yield server, process


def _arguments(config: Config, server: ManagedServer, port: int) -> list[str]:
    serve, window = config.serve, config.model.window
    arguments = ["serve", server.base, "--host", serve.host, "--port", str(port), *_adapter_arguments(serve, server)]
    arguments += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    arguments += ["--gpu-memory-utilization", str(serve.gpu_share)] if serve.gpu_share else []
    arguments += ["--tensor-parallel-size", str(len(serve.gpus))] if len(serve.gpus) > 1 else []
    arguments += ["--max-num-seqs", str(MOST_SEQUENCES)]
    if server.base == DEFAULT_GPU_MODEL:
        arguments += DEFAULT_MODEL_ARGUMENTS
    # `auto` is the model's whole window, or as much of it as the card holds.
    return [*arguments, "--max-model-len", str(window or "auto"), *serve.vllm_args]


def _adapter_arguments(serve: ServeConfig, server: ManagedServer) -> list[str]:
    """Build the options for adapters, so that the promoted policy is there from the first request on."""
    folders = {server.model: Path(server.model).expanduser().resolve()} if server.model != server.base else {}
    arguments, ranks = [], []
    if server.takes_adapters:
        folders |= adapters_in_service(Registry(), serve.retire_after, server.base)
        # At once: the served policy, its predecessor, and a night's two.
        arguments, ranks = ["--max-loras", "4", "--max-cpu-loras", "8"], [serve.lora_rank]
        arguments += ["--middleware", "ctxagent_key.RequireKey"]
        arguments += ["--api-server-count", "1"]  # Data parallelism would start several, which cannot load adapters.
    ranks += [adapter.rank for folder in folders.values() if (adapter := read_adapter(str(folder)))]
    if folders:
        arguments += ["--lora-modules", *(json.dumps({"name": n, "path": str(path)}) for n, path in folders.items())]
    return [*arguments, "--enable-lora", "--max-lora-rank", str(servable_rank(max(ranks)))] if ranks else []


async def _wait_until_ready(
    server: ManagedServer, process: asyncio.subprocess.Process, log: Path, timeout: float, listener: Notify
) -> None:
    deadline = asyncio.get_running_loop().time() + timeout
    async with httpx.AsyncClient(trust_env=False) as client:
        while process.returncode is None and asyncio.get_running_loop().time() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if (await client.get(server.base_url.removesuffix("/v1") + "/health")).is_success:
                    return
            listener(Notice(f"Starting vLLM: {''.join(_log_lines(log)[-1:])}", transient=True))
            await asyncio.sleep(0.5)
    lines = _log_lines(log)
    errors = [line for line in lines if "Error:" in line or "error:" in line] or lines
    problem = f"did not start within {timeout:g} s" if process.returncode is None else "failed to start"
    raise ModelError(
        f"vLLM {problem}: {''.join(errors[:1])[-400:]}\nThe whole log is {log}. If memory ran out, choose "
        "a smaller --model. `ctxagent doctor` checks the driver, and `serve.vllm_args` passes other options."
    )


def _log_lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").strip().splitlines()


def _free_port(wanted: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(f"Port {wanted} cannot be used ({error.strerror}). Choose another with --port.") from None


def _address_file() -> Path:
    return state_dir() / "server.json"
