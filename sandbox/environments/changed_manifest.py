"""The environment that a patch describes, if it changes the project's dependencies."""

import contextlib
import posixpath
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.files import Files

_MANIFEST = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|.*requirements.*\.txt|package\.json|.*[-.]lock(\.\w+)?|go\.mod"
)


@dataclass(frozen=True)
class PatchedEnvironment:
    environment: Environment
    """Its snapshot is still the base tree, so the patch's files must be written into each workspace."""
    manifests: list[str] = field(default_factory=list)
    """The patch's paths that made the environment differ."""
    untested: str | None = None
    """A sentence for the result, if a change of dependencies could not be put into effect."""


@contextlib.asynccontextmanager
async def patched_environment(
    environment: Environment, patch: Files, progress: Progress
) -> AsyncIterator[PatchedEnvironment]:
    """Give the environment that `patch` describes, which is `environment` itself if no dependency changes."""
    changed = sorted(path for path in patch if _MANIFEST.fullmatch(posixpath.basename(path)))
    untested = f"A change of dependencies in {', '.join(changed)} was not tested." if changed else None
    yield PatchedEnvironment(environment, [], untested)
