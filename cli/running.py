"""How every command runs: signals, errors and exit codes."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.text import Text

from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import interrupted
from ctxagent.common.text import printable

T = TypeVar("T")

messages = Console(stderr=True, highlight=False)


class Interrupted(Exception):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """A first Ctrl-C, SIGTERM or hang-up cancels the work, which cleans up. A second one kills the process."""
    signals = _stopping_signals()
    received: list[int] = []
    interrupted.clear()

    async def supervise() -> T:
        task = asyncio.ensure_future(work)

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()
            interrupted.set()
            for each in signals:
                signal.signal(each, signal.SIG_DFL)

        for number in signals:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        try:
            return await task
        except asyncio.CancelledError:
            raise Interrupted(received[0]) from None

    return asyncio.run(supervise())


@contextlib.contextmanager
def stopped_by_signals(consequence: str, *, as_json: bool) -> Iterator[None]:
    """For work that seldom waits, and so could not be cancelled: a signal unwinds it at once."""

    def interrupt(number: int) -> None:
        raise KeyboardInterrupt(number)

    def stop(number: int, _: object) -> None:
        # Raised inside one of several tasks, it would be logged with a traceback. So the loop raises it between them.
        with contextlib.suppress(RuntimeError):  # No loop is running.
            if len(asyncio.all_tasks()) > 1:
                asyncio.get_running_loop().call_soon_threadsafe(interrupt, number)
                return
        interrupt(number)

    earlier = {number: signal.signal(number, stop) for number in _stopping_signals()}
    try:
        yield
    except KeyboardInterrupt as interruption:
        print_failure(f"Interrupted. {consequence}", as_json=as_json)
        raise typer.Exit(128 + next(iter(interruption.args), signal.SIGINT)) from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[signal.Signals]:
    """One that is ignored, as under `nohup`, stays so."""
    return [s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]


@contextlib.contextmanager
def reported_errors(*, as_json: bool = False) -> Iterator[None]:
    try:
        with explained_os_errors():
            yield
    except CtxagentError as error:
        print_failure(str(error), as_json=as_json)
        raise typer.Exit(error.exit_code) from None
    except Interrupted as interruption:
        print_failure("Interrupted. The work so far is kept: run the same command to resume.", as_json=as_json)
        raise typer.Exit(interruption.exit_code) from None


@contextlib.contextmanager
def stray_output_to_stderr() -> Iterator[None]:
    """Ray and other libraries print to standard output, which is for the result alone."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def print_error(message: str) -> None:
    messages.print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)


def print_failure(message: str, *, as_json: bool) -> None:
    print_error(message)
    if as_json:
        print(json.dumps({"status": "error", "steps": 0, "refusals": [], "error": message}))
