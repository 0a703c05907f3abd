"""Opening the policy that suits the configured model."""

import contextlib
from collections.abc import AsyncIterator

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.chat import ChatPolicy
from ctxagent.agent.policies.manual import ManualPolicy
from ctxagent.agent.policies.tokens import TokenPolicy
from ctxagent.common.errors import InputError
from ctxagent.models.chat import ChatModel
from ctxagent.models.connect import open_model, route
from ctxagent.store.config import Config


@contextlib.asynccontextmanager
async def open_policy(config: Config, listener: Listener) -> AsyncIterator[Policy]:
    """Open the model, and wrap it in the policy for its interface."""
    chosen = route(config.model)
    if chosen != "endpoint":  # Before a model is loaded or a server is started.
        _check_prices(config, known=False)
    if chosen == "manual":
        yield ManualPolicy()
        return
    async with open_model(config, listener) as model:
        _check_prices(config, known=model.prices is not None)
        yield ChatPolicy(model, listener) if isinstance(model, ChatModel) else await TokenPolicy.create(model)


def _check_prices(config: Config, *, known: bool) -> None:
    if config.agent.max_cost and not known:
        raise InputError(
            "--max-cost cannot be kept, because the model's prices are not known. For an endpoint, give them in "
            "dollars per million tokens (--set model.prices.input=3 --set model.prices.output=15), or use --max-tokens."
        )
