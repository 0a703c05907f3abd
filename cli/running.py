"""How every command runs: signals, errors and exit codes."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

import typer

from ctxagent.cli.output import print_failure
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import interrupted

T = TypeVar("T")


class Interrupted(Exception):
    """A signal has cancelled the work."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def fail(message: str, exit_code: int, *, as_json: bool) -> NoReturn:
    """End the command with an error."""
    print_failure(message, as_json=as_json)
    raise typer.Exit(exit_code) from None


@contextlib.contextmanager
def reported_errors(*, as_json: bool = False) -> Iterator[None]:
    """Turn an expected error into its message and exit code. Its traceback goes to the debug log alone."""
    try:
        with explained_os_errors():
            yield
    except CtxagentError as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=True)
        fail(str(error), error.exit_code, as_json=as_json)
    except Interrupted as interruption:
        message = "Interrupted. The work so far is kept: run the same command to resume."
        fail(message, interruption.exit_code, as_json=as_json)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. A first Ctrl-C, SIGTERM or hang-up cancels it, so that it cleans up. A second kills the process."""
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
    """Let a signal unwind the work at once. This is for work that seldom waits, and so could not be cancelled."""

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
        fail(f"Interrupted. {consequence}", 128 + next(iter(interruption.args), signal.SIGINT), as_json=as_json)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[signal.Signals]:
    """List the signals that stop a command. One that is ignored, as under `nohup`, stays so."""
    return [s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]


@contextlib.contextmanager
def stray_output_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, since Ray and other libraries would print into the result."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
