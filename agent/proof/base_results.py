"""Results on the base, which are kept for as long as the tree and the environment stay the same."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import TypeAdapter

from ctxagent.common.digests import digest_of_value
from ctxagent.common.home import state_dir
from ctxagent.common.leases import evict, lease_existing, lease_temporary, publish
from ctxagent.sandbox.contract import Environment

_RESULTS_KEPT = 256
_VERSION = 1  # Part of the key. Raise it when a runner's results or ids change.

Result = TypeVar("Result")


async def cached(
    environment: Environment,
    what: object,
    kind: type[Result],
    run: Callable[[], Awaitable[Result]],
    is_settled: Callable[[Result], bool],
) -> Result:
    """Return the stored result of `what`, or else `run` it. A result that a limit cut short is not stored."""
    recipe, cache = environment.recipe, state_dir("cache", "base-results")
    settings = recipe.variables, recipe.config.model_dump(mode="json")
    target = cache / digest_of_value((environment.snapshot.digest, environment.key, settings, what, _VERSION), 24)
    if lease := lease_existing(target):
        try:
            return TypeAdapter(kind).validate_json((lease.folder / "result.json").read_bytes())
        finally:
            lease.release()
    result = await run()
    if is_settled(result):
        building = lease_temporary()
        (building.folder / "result.json").write_bytes(TypeAdapter(kind).dump_json(result))
        publish(building, target).release()
        evict(cache, _RESULTS_KEPT)
    return result
