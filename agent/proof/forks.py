"""Fresh sandboxes that hold the base with some of the patch, which is where every experiment runs."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from ctxagent.agent.proof.split import SplitPatch
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.changed_manifest import PatchedEnvironment
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import CommandResult, Workspace
from ctxagent.store.trajectory import ProofRun

OUTPUT_BYTES = 3000


class Fork(Workspace):
    """A workspace whose Python orders its sets by `seed`, so that two forks differ by their files alone."""

    seed = 0

    async def run(self, command: str, *, timeout: float, max_output: int = 16_000, raw: bool = False) -> CommandResult:
        seeded = f'export PYTHONHASHSEED="${{PYTHONHASHSEED:-{self.seed}}}"; {command}'
        return await super().run(seeded, timeout=timeout, max_output=max_output, raw=raw)


@dataclass(frozen=True)
class Forks:
    """Starts forks of `base`. One that holds a changed manifest gets the dependencies of `patched`.

    `hide` takes secrets out of what the forks print. Given the `patch`, a manifest counts as changed only by the fix,
    and not by the settings for tests that it holds too.
    """

    base: Environment
    patched: PatchedEnvironment | None = None
    hide: Callable[[str], str] = str
    patch: SplitPatch | None = None

    @contextlib.asynccontextmanager
    async def open(self, files: Files, seed: int = 0) -> AsyncIterator[Fork]:
        environment = self.patched.environment if self.patched and self._is_patched(files) else self.base
        async with await Fork.start(environment, files) as fork:
            fork.seed = seed
            yield fork

    async def run(
        self, command: str, files: Files, timeout: float, *, seed: int = 0, max_output: int = OUTPUT_BYTES
    ) -> ProofRun:
        async with self.open(files, seed) as fork:
            outcome = await fork.run(command, timeout=timeout, max_output=max_output)
        killed = f"\n[killed at the {outcome.limit} limit]" if outcome.limit else ""
        return ProofRun(exit_code=outcome.exit_code, output=self.hide(outcome.output) + killed)

    def _is_patched(self, files: Files) -> bool:
        manifests = self.patched.manifests if self.patched else []
        if self.patch and (fixed := set(manifests).intersection(self.patch.paths("fix"))):
            unfixed = self.patch.without(self.patch.fix)
            return all(path in files and (path not in unfixed or files[path] != unfixed[path]) for path in fixed)
        return any(path in files for path in manifests)
