"""The public API: `solve` an issue, `resume` or `revise` a run, or `check` a change. Only these names are stable.

Each is imported when it is first used, because `agent/hooks/` runs on every turn of another agent and must start fast.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctxagent.agent.api import resume, resume_async, revise, revise_async, solve, solve_async
    from ctxagent.agent.checking import check, check_async
    from ctxagent.agent.delivery.deliver import Delivery
    from ctxagent.agent.events import Event, FromAttempt
    from ctxagent.agent.result import Result
    from ctxagent.common.events import Notice

__all__ = [
    "Delivery",
    "Event",
    "FromAttempt",
    "Notice",
    "Result",
    "check",
    "check_async",
    "resume",
    "resume_async",
    "revise",
    "revise_async",
    "solve",
    "solve_async",
]

_MODULES = {
    "agent.api": ("resume", "resume_async", "revise", "revise_async", "solve", "solve_async"),
    "agent.checking": ("check", "check_async"),
    "agent.delivery.deliver": ("Delivery",),
    "agent.events": ("Event", "FromAttempt"),
    "agent.result": ("Result",),
    "common.events": ("Notice",),
}

if not TYPE_CHECKING:  # mypy would let any misspelt name through.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"ctxagent.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
