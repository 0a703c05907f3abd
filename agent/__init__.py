"""The public API: `solve` an issue, `resume` or `revise` a run, or `check` a change. Only these names are stable."""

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
