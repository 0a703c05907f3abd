"""Starting a project's services, such as a database, and waiting until they are ready.

They run in a companion of the model's sandbox, which shares its loopback and /tmp but has a tree of its own. So they
outlive each command, and cannot change the files that the gate watches.
"""

import asyncio
import re
import shlex
import time
from collections.abc import Mapping
from typing import NamedTuple

from ctxagent.common.errors import SandboxError
from ctxagent.common.text import shortened
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.sandbox.shell import Shell
from ctxagent.store.config import EnvironmentConfig

LOGS = "/tmp/ctxagent-services"

_POLL_SECONDS = 0.05
# How long a service must have been idle to count as ready: if it listens on a socket, and if it does not.
_SETTLED_SECONDS, _SILENT_SECONDS = 0.3, 5
_TICKS_PER_SECOND = 100
_IDLE_SHARE_OF_A_CORE = 0.1
_LONGEST_PAUSE_SECONDS = 30  # A longer `sleep` only keeps a script alive.
_PROCESS = re.compile(rb"(?m)^(\d+) \(.*\) (\S) (.*)$")
_LISTENING = re.compile(rb"(?m)^ *\d+: (\S+) \S+ (?:0A|07) |^\S+: \S+ \S+ 00010000 \S+ \S+ +(\d+)")
_SLEEP = re.compile(rb"(?m)^/proc/(\d+)/cmdline:sleep\0(\d*\.?\d+)s?\0")


class ServiceError(SandboxError):
    """A service failed. The sandbox itself still works."""


class _Sample(NamedTuple):
    """A service's processes at one moment. `ticks` is their processor time, and `sleeps` those in a short `sleep`."""

    time: float
    exit_code: int | None
    processes: frozenset[int]
    groups: frozenset[bytes]
    sockets: frozenset[tuple[bytes, bytes]]
    ticks: int
    is_running: bool
    sleeps: frozenset[int]


def command_line(command: str, variables: Mapping[str, str]) -> str:
    """A script that runs `command` in a new bash at /testbed. Nothing in the values of `variables` is expanded."""
    given = "".join(f"{shlex.quote(f'{name}={value}')} " for name, value in variables.items())
    shell = f'env {given}"$BASH"' if given else "bash"
    return f"cd {ROOT} && exec {shell} -c {shlex.quote(command)}"


class Services:
    """The services of one sandbox. `shell` is its companion's."""

    def __init__(self, shell: Shell, config: EnvironmentConfig) -> None:
        self._shell = shell
        self._config = config
        self._started = 0
        self._reported: set[int] = set()

    async def start(self) -> None:
        """Start each service once the one before is ready. Raises ServiceError if one fails."""
        for number, command in enumerate(self._config.services, 1):
            before = await self._sample(number)
            run = f"({command_line(command, self._config.variables)}) >{LOGS}/{number}.log 2>&1"
            # Job control gives it a process group, by which its processes are told from the driver's.
            script = f"mkdir -p {LOGS}; set -m; {{ {run}; echo $? >{LOGS}/{number}.exit; }} </dev/null &>/dev/null &"
            await self._shell.stream(script, lambda _: None, timeout=self._config.service_timeout + 60)
            self._started = number
            if problem := await self._wait_until_ready(number, before):
                self._reported.add(number)
                raise ServiceError(await self._describe(number, problem))

    async def failures(self) -> list[str]:
        """Describe each service that has failed since it was ready, once."""
        messages = []
        for number in sorted(set(range(1, self._started + 1)) - self._reported):
            if code := (await self._sample(number)).exit_code:
                self._reported.add(number)
                messages.append(await self._describe(number, f"has stopped with exit code {code}"))
        return messages

    async def _wait_until_ready(self, number: int, before: _Sample) -> str | None:
        """Return what went wrong, if anything.

        A script that stays in the foreground never says that it is ready. Nor is an open port enough, as a script may
        start its server and then load data into it. So a service is ready when it has also stopped working.
        """
        last, settled_at, idle_seconds, first_sleeps = before, None, 0.0, frozenset[int]()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = await self._sample(number, before.groups)
            listens = bool(now.sockets - before.sockets)
            if now.exit_code:
                return f"exited with {now.exit_code}"
            has_just_ended = now.exit_code == 0 and last.exit_code is None
            has_waited_itself = has_just_ended and bool(last.sockets - before.sockets)
            if now.exit_code == 0 and (has_waited_itself or not now.processes):
                return None
            elapsed = now.time - last.time
            allowed_ticks = 1 + _IDLE_SHARE_OF_A_CORE * _TICKS_PER_SECOND * elapsed
            is_idle = not now.is_running and now.ticks - last.ticks <= allowed_ticks
            is_unchanged = (now.processes, now.sockets) == (last.processes, last.sockets)
            # The first `sleep` may be a wait for the server. A worker that sleeps in a loop must be ready some time.
            first_sleeps = first_sleeps or now.sleeps
            idle_seconds += elapsed if is_idle and not now.sleeps & first_sleeps else 0
            settled_at = (settled_at or now.time) if is_idle and is_unchanged and not now.sleeps else None
            has_settled = listens and settled_at and now.time - settled_at >= _SETTLED_SECONDS
            if has_settled or idle_seconds >= _SILENT_SECONDS:
                return None
            if now.time - before.time > self._config.service_timeout:
                limit = f"{self._config.service_timeout:g} s (`environment.service_timeout`)"
                return None if listens else f"was still at work after {limit}, and listened on no port"
            last = now

    async def _sample(self, number: int, others: frozenset[bytes] = frozenset()) -> _Sample:
        """Look at the service `number`, whose processes are all but the driver's and those in the groups `others`."""
        script = f"""exec 2>/dev/null
            read -r code <{LOGS}/{number}.exit; echo "$code"
            cat /proc/[0-9]*/stat /proc/net/{{tcp,tcp6,udp,udp6,unix}}; grep -aH ^sleep /proc/[0-9]*/cmdline; :"""
        code, _, listing = (await self._shell.housekeep(script)).partition(b"\n")
        # After the state come the parent, the process group and, from the eleventh on, four counts of ticks.
        rows = {int(pid): (state, fields.split()) for pid, state, fields in _PROCESS.findall(listing)}
        others |= {rows[1][1][1]}
        theirs = {pid: row for pid, row in rows.items() if row[1][1] not in others and row[0] != b"Z"}
        sleeps = (int(pid) for pid, seconds in _SLEEP.findall(listing) if float(seconds) <= _LONGEST_PAUSE_SECONDS)
        return _Sample(
            time=time.monotonic(),
            exit_code=int(code) if code.isdigit() else None,
            processes=frozenset(theirs),
            groups=frozenset(fields[1] for _, fields in theirs.values()),
            sockets=frozenset(_LISTENING.findall(listing)),
            ticks=sum(int(count) for _, fields in theirs.values() for count in fields[10:14]),
            is_running=any(state in b"RD" for state, _ in theirs.values()),
            sleeps=frozenset(sleeps).intersection(theirs),
        )

    async def _describe(self, number: int, problem: str) -> str:
        output = BoundedOutput(4000)
        output.add(await self._shell.housekeep(f"tail -c 4000 {LOGS}/{number}.log 2>/dev/null; :"))
        ending = "\n".join(output.text().splitlines()[-15:]).strip()
        name = shortened(self._config.services[number - 1], 200)
        return f"The service `{name}` {problem}. " + (
            f"Its output ended:\n{ending}" if ending else "It printed nothing."
        )
