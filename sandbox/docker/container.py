"""One container with the driver as its main process, reached over one attached stream."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from docker import APIClient
from docker.types import LogConfig

from ctxagent.common.errors import SandboxError
from ctxagent.common.leases import lease_temporary
from ctxagent.sandbox.docker.engine import ENGINE_ERRORS, LEASE_LABEL, OWNER_LABEL, explained, owner
from ctxagent.sandbox.environments.grants import PRIVATE
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.shell import Shell, driver_script
from ctxagent.store.config import SandboxConfig

_NEEDS = "It needs bash and the GNU coreutils, findutils, grep and tar. Use a Debian-based image, or add them."
# Databases refuse to run as root. This user can still reach all of its own container, and has the name that the model's
# commands have, since clients such as psql log in under theirs.
_AS_ORDINARY_USER = f"""
    echo "root:x:61000:61000::$HOME:/bin/bash" >> /etc/passwd && command -v setpriv >/dev/null || exec "$@"
    chown 61000 {ROOT} {ROOT}/.git 2>/dev/null
    kept=+dac_override,+fowner
    exec setpriv --reuid=61000 --regid=61000 --clear-groups --inh-caps=$kept --ambient-caps=$kept "$@"
"""


class Container:
    def __init__(self, api: APIClient) -> None:
        self._api = api
        self._lease = lease_temporary()
        self._name = f"ctxagent-{self._lease.folder.name}"
        # The SDK blocks. One thread of its own keeps calls in order, and many containers out of each other's way.
        self._thread = ThreadPoolExecutor(1)
        self._stream: Any = None
        self._closed = False
        self.shell = Shell(self)
        self.id = ""

    @classmethod
    async def start(
        cls,
        api: APIClient,
        image: str,
        config: SandboxConfig,
        variables: dict[str, str],
        *,
        setup: bool = False,
        offline: bool = False,
        lends_tmp: bool = False,
        beside: "Container | None" = None,
    ) -> Self:
        """Start a container. One for services shares the loopback of the one that it is `beside`, which `lends_tmp`."""
        container = cls(api)
        try:
            await container._call(container._start, image, config, variables, setup, offline, lends_tmp, beside)
            check = "{ find / -maxdepth 0 -printf '' && comm -z /dev/null /dev/null && tar --version; } | grep GNU"
            if setup and await container.shell.stream(check, lambda _: None, timeout=120) != 0:
                raise SandboxError(f"The image lacks tools that the sandbox uses. {_NEEDS}")
        except BaseException:
            await container.close()
            raise
        return container

    def _start(
        self,
        image: str,
        config: SandboxConfig,
        variables: dict[str, str],
        setup: bool,
        offline: bool,
        lends_tmp: bool,
        beside: "Container | None",
    ) -> None:
        limits: dict[str, Any] = {
            "network_mode": "none",
            "cap_drop": ["ALL"],
            "mem_limit": f"{config.memory_mb}m",
            "memswap_limit": f"{config.memory_mb}m",
        }
        driver = driver_script(variables, config.max_file_mb, keeps_processes=beside is not None)
        entrypoint = ["bash", "--norc", "-c", driver, "sandbox"]
        if beside:
            entrypoint = ["bash", "--norc", "-c", _AS_ORDINARY_USER, "sandbox", *entrypoint]
            limits |= {"network_mode": f"container:{beside.id}", "volumes_from": [beside.id]}
            limits["cap_add"] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID"]
        with explained("start a container"):
            self.id = self._api.create_container(
                image,
                name=self._name,
                entrypoint=entrypoint,
                volumes=["/tmp"] if lends_tmp else None,
                command=[],
                user="0",
                working_dir="/",
                # Attached and not detached, its input closes when this process dies, which ends the driver.
                stdin_open=True,
                labels={OWNER_LABEL: owner(), LEASE_LABEL: self._lease.folder.name},
                platform=config.platform,
                healthcheck={"Test": ["NONE"]},
                use_config_proxy=False,  # The client's proxy settings may hold a password.
                host_config=self._api.create_host_config(
                    auto_remove=True,
                    init=False,
                    security_opt=["no-new-privileges"],
                    pids_limit=config.max_processes,
                    log_config=LogConfig(type="none"),  # Or the engine would keep all that a command prints.
                    tmpfs={PRIVATE: "mode=700"},
                    **(limits if not setup else {"network_mode": "none"} if offline else {}),
                ),
            )["Id"]
            # Without an empty `detachKeys`, Podman would hang up at a Ctrl-P Ctrl-Q inside a file.
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1, "detachKeys": ""}
            self._stream = self._api.attach_socket(self.id, streams)
            self._socket.settimeout(None)  # A command may be silent for as long as its own limit.
            self._frames = _frames(self._socket)
            try:
                self._api.start(self.id)
            except ENGINE_ERRORS as error:
                if "executable file" in str(error):
                    raise SandboxError(f"The image has no bash. {_NEEDS}") from None
                raise

    async def send(self, data: bytes) -> None:
        await self._call(self._socket.sendall, data)

    async def receive(self) -> bytes:
        chunk: bytes = await self._call(next, self._frames, b"")
        return chunk

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._stream is not None:
                await self._wake_reader()
            await self._call(self._remove)
        finally:
            self._thread.shutdown(wait=False)
            self._lease.discard()

    async def _wake_reader(self) -> None:
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:  # The SDK's ssh stream is a pipe that only looks like a socket. It ends with the container.
            await asyncio.to_thread(self._remove_container)

    def _remove(self) -> None:
        self._remove_container()
        if self._stream is not None:
            with contextlib.suppress(OSError):  # Closing an ssh stream writes to it.
                getattr(self._stream, "_response", self._stream).close()

    def _remove_container(self) -> None:
        with contextlib.suppress(*ENGINE_ERRORS):  # It may be removing itself; the next sweep makes sure.
            self._api.remove_container(self._name, force=True, v=True)

    @property
    def _socket(self) -> Any:
        # Plain connections come wrapped; TLS and SSH ones do not.
        return getattr(self._stream, "_sock", self._stream)

    async def _call(self, function: Any, *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def _frames(stream: Any) -> Iterator[bytes]:
    """Each frame has an 8-byte header that ends with its size.

    The SDK's own reader polls the socket before each read, and so waits for ever on data that TLS has buffered.
    """
    while True:
        header = b""
        while len(header) < 8:
            if not (part := stream.recv(8 - len(header))):
                return
            header += part
        (size,) = struct.unpack(">4xL", header)
        while size:
            if not (chunk := stream.recv(size)):
                return
            size -= len(chunk)
            yield chunk
