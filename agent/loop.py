"""The agent's loop: ask the policy, carry out its calls, record the step."""

import asyncio
import logging
import time

from ctxagent.agent.episode import Episode
from ctxagent.agent.history import History
from ctxagent.agent.policies.base import Policy, PolicyQuit
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.errors import SuspectedOverflow, WindowExceeded
from ctxagent.store.trajectory import Reply, Step, StopReason, Turn

REPEATS_BEFORE_WARNING = 3
STEPS_LEFT_WARNING = 8


_log = logging.getLogger(__name__)


async def run_loop(episode: Episode, history: History, policy: Policy, toolbox: Toolbox) -> StopReason:
    """Take steps until the model submits or a limit is reached."""
    episode.start_clock()
    max_time = episode.limits.max_time
    try:
        async with asyncio.timeout(max_time - episode.seconds if max_time else None):
            while not (limit := episode.limit_reached()):
                turn = await _next_turn(episode, history, policy)
                if turn is None:
                    return "window"
                if await _take_step(turn, episode, history, toolbox):
                    return "submitted"
            return limit
    except TimeoutError:
        return "time"
    except PolicyQuit:
        return "interrupted"


async def _next_turn(episode: Episode, history: History, policy: Policy) -> Turn | None:
    """Ask the policy. Returns None if the conversation cannot be made to fit the model's window."""
    if history.is_near(policy.window):
        _fold(episode, history)
    while True:
        began = time.monotonic()
        try:
            turn = await policy.act(history)
        except WindowExceeded as error:
            _log.debug("The prompt of step %d does not fit the window", episode.steps + 1)
            if _fold(episode, history):
                continue
            if isinstance(error, SuspectedOverflow):
                raise
            if episode.steps:
                return None
            raise InputError(
                f"The issue does not fit the model's window{error.said}. Shorten it, lower `model.max_reply_tokens`, "
                "or use a larger model."
            ) from None
        return updated(turn, seconds=time.monotonic() - began)


def _fold(episode: Episode, history: History) -> bool:
    """Make room by folding old replies away. Returns False if nothing could go."""
    fold = history.plan_fold() if episode.limits.fold else None
    if fold:
        history.fold(fold)
        episode.commit(fold)
    return fold is not None


async def _take_step(turn: Turn, episode: Episode, history: History, toolbox: Toolbox) -> bool:
    """Carry out a turn's calls, and record the step. Returns whether it ended the run."""
    replies: list[Reply] = []
    try:
        for call in turn.calls:
            replies.append(await toolbox.call(call))
            if replies[-1].final:
                break
    except BaseException:
        if replies:  # Their changes are in the patch, so a resumed run must find them.
            replies += map(toolbox.abandon, turn.calls[len(replies) :])
            episode.commit(Step(number=episode.steps + 1, turn=turn, replies=replies))
        raise
    step = with_advice(Step(number=episode.steps + 1, turn=turn, replies=replies), episode)
    history.add(step)
    episode.commit(step)
    return any(reply.final for reply in replies)


def with_advice(step: Step, episode: Episode) -> Step:
    """Add the loop's advice to the last reply, or as a message of its own if there is no reply."""
    advice = []
    if step.turn.cut_short:
        advice.append("Your message was cut off at the length limit. Say less, or work in smaller pieces.")
    if step.turn.garbled:
        advice.append("The server could not read your tool call, so nothing happened. Send a well-formed one.")
    elif not step.replies:
        missing = "tool call" if step.turn.form == "tools" else "<action>"
        advice.append(f"Your message held no {missing}, so nothing happened. Act, or `submit` if you are done.")
    if episode.repeats_with(step) >= REPEATS_BEFORE_WARNING:
        advice.append("You are repeating yourself, with the same result. Try something else, or the run will end.")
    if episode.limits.max_steps - step.number == STEPS_LEFT_WARNING < step.number:
        advice.append(f"{STEPS_LEFT_WARNING} steps are left. Finish the fix, check it, and submit.")
    if not advice:
        return step
    if not step.replies:
        return updated(step, note=" ".join(advice))
    last = updated(step.replies[-1], text=f"{step.replies[-1].text}\n\n{' '.join(advice)}")
    return updated(step, replies=[*step.replies[:-1], last])
