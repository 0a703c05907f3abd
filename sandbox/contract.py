"""What a kind of sandbox must provide. `tests/sandbox/test_conformance.py` holds each kind to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ctxagent.sandbox.environments.ecosystem import SetupStep
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe
from ctxagent.sandbox.shell import Shell
from ctxagent.sandbox.snapshot import Snapshot

Progress = Callable[[str], None]


class Stat(NamedTuple):
    st_mode: int
    size: int


@dataclass
class Overrun:
    """Names the limit that a command was killed for, if any."""

    limit: str | None = None


class Box(Protocol):
    """One running sandbox: the snapshot at /testbed, its own /tmp, no network, and the driver as process 1."""

    shell: Shell

    def limited(self) -> AbstractAsyncContextManager[Overrun]:
        """Hold the limits on memory and processes while a command runs."""

    async def touched(self) -> dict[str, Stat | None]:
        """At least every path in /testbed and /tmp that changed since the last call, cache folders aside."""

    def preinstalled(self, path: str) -> bool:
        """Whether set-up or the image put this path there."""

    async def add_git(self) -> None:
        """Fill /testbed/.git from the snapshot's, once that is built. Until then it may be empty."""

    async def start_companion(self) -> "Box":
        """Start a box for services, which shares only this one's loopback and /tmp. Close it before this one.

        Its processes outlive the command that started them, and are not root's.
        """

    async def close(self) -> None:
        """End every process and free all space. Safe to call twice."""


class Environment(Protocol):
    """A snapshot with its set-up done. Boxes started from it share nothing that they can write."""

    snapshot: Snapshot
    recipe: EnvironmentRecipe
    key: str
    """Two environments with the same key have the same things installed."""
    warnings: list[str]

    async def start(self) -> Box: ...

    async def extended(self, steps: Sequence[SetupStep], progress: Progress) -> "Environment":
        """A copy, cached like this one, in which more set-up has run. Its `warnings` are those of the steps alone."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    description: str

    async def prepare(self, snapshot: Snapshot, recipe: EnvironmentRecipe, progress: Progress) -> Environment:
        """Run the recipe's set-up, unless it is cached."""

    def close(self) -> None: ...
