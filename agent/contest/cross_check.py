"""Every proof against every fix. A run starts as soon as both of its attempts have ended, and none is made twice."""

import asyncio
from collections.abc import Hashable

from ctxagent.agent.contest.entrant import Entrant
from ctxagent.agent.proof.prove import run_in_fork
from ctxagent.sandbox.contract import Environment
from ctxagent.store.contest import Entry
from ctxagent.store.errors import CtxagentError, explained_os_errors

_TRIES = 2


class CrossCheck:
    """Proofs use the CPU, and would time out if they all ran at once, so each takes one of the `cores`."""

    def __init__(self, environment: Environment, timeout: float, cores: asyncio.Semaphore) -> None:
        self._environment = environment
        self._timeout = timeout
        self._cores = cores
        self._entrants: list[Entrant] = []
        self._trials: set[Hashable] = set()
        self._held: dict[Hashable, bool] = {}

    def add(self, entrant: Entrant, tasks: asyncio.TaskGroup) -> None:
        if entrant.command:
            self._trials.add(_trial(entrant, entrant))
            self._held[_trial(entrant, entrant)] = True
        for other in self._entrants:
            for owner, rival in ((entrant, other), (other, entrant)):
                if owner.command and (trial := _trial(owner, rival)) not in self._trials:
                    self._trials.add(trial)
                    tasks.create_task(self._run(owner, rival))
        self._entrants.append(entrant)

    def holds(self, owner: Entrant, rival: Entrant) -> bool | None:
        """None if it could not be run."""
        return self._held.get(_trial(owner, rival))

    async def _run(self, owner: Entrant, rival: Entrant) -> None:
        trial = _trial(owner, rival)
        if rival.disarms_tests and not owner.disarms_tests:
            self._held.setdefault(trial, False)
        async with self._cores:
            for _ in range(_TRIES):
                if trial in self._held:
                    return
                try:
                    with explained_os_errors():
                        files = owner.facing(rival)
                        run = await run_in_fork(owner.command or "", files, self._environment, self._timeout)
                except CtxagentError:
                    continue
                self._held.setdefault(trial, run.exit_code == 0)


def entries_of(entrants: list[Entrant], checks: CrossCheck | None) -> list[Entry]:
    """The half-done patch of an attempt that crashed competes only if there is no other."""
    patched = [entrant for entrant in entrants if entrant.result.patch]
    competing = [entrant for entrant in patched if entrant.result.status != "error"] or patched
    speakers: dict[Hashable, Entrant] = {}
    for entrant in sorted(competing, key=lambda e: (not e.command, e.cuts_tests, e.number)):
        speakers.setdefault(entrant.identity, entrant)

    def entry(entrant: Entrant) -> Entry:
        fields = {name: getattr(entrant.result, name) for name in ("status", "stop_reason", "steps", "usage", "error")}
        if entrant not in competing:
            return Entry(attempt=entrant.number, **fields)
        held = {
            owner.number: owner.identity == entrant.identity or (checks.holds(owner, entrant) if checks else None)
            for owner in competing
            if owner.command
        }
        return Entry(
            attempt=entrant.number,
            fix=speakers[entrant.identity].number,
            passes=[number for number in held if held[number]],
            fails=[number for number in held if held[number] is False],
            not_run=[number for number in held if held[number] is None],
            cuts_tests=entrant.cuts_tests,
            **fields,
        )

    return list(map(entry, entrants))


def _trial(owner: Entrant, rival: Entrant) -> Hashable:
    return owner.command, frozenset(owner.proof_files.items()), frozenset(c.path for c in owner.fix), rival.identity
