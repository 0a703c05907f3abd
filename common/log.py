"""The debug log. Modules write to `logging.getLogger(__name__)`, and secrets are hidden on the way out."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from ctxagent.common.files import private_opener
from ctxagent.common.text import printable

LOG_NAME = "ctxagent.log"

Hide = Callable[[str], str]

_logger = logging.getLogger("ctxagent")
_logger.setLevel(logging.DEBUG)
_logger.propagate = False  # A handler of the caller's would get lines whose secrets are not hidden yet.

# Many runs share one process, so each task carries its own run's file.
_file: ContextVar[tuple[Path, Hide] | None] = ContextVar("debug_log", default=None)


class _Handler(logging.Handler):
    hide_on_terminal: Hide | None = None

    def emit(self, record: logging.LogRecord) -> None:
        file = _file.get()
        if not file and not self.hide_on_terminal:
            return
        line = self.format(record)
        if file:
            path, hide = file
            line = printable(hide(line))
            # A log that cannot be written must not fail the run.
            with contextlib.suppress(OSError), open(path, "a", encoding="utf-8", opener=private_opener) as output:
                print(line, file=output)
        if self.hide_on_terminal:
            print(printable(self.hide_on_terminal(line)), file=sys.stderr)


_handler = _Handler()
_handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
_logger.addHandler(_handler)


def show_debug_log(hide: Hide) -> None:
    """Write the log to standard error from now on, as `--verbose` does."""
    _handler.hide_on_terminal = hide


@contextlib.contextmanager
def debug_log_in(folder: Path, hide: Hide) -> Iterator[None]:
    """Append what this task and those that it starts log to a file in `folder`."""
    token = _file.set((folder / LOG_NAME, hide))
    try:
        yield
    finally:
        _file.reset(token)
