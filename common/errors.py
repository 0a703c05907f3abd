"""Errors that a user can act on. Each message names the cause and the cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_OF_A_PATH = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG}


class CtxagentError(Exception):
    """A failure that is not a bug in ctxagent. `exit_code` is what the command exits with."""

    exit_code = 3


class InputError(CtxagentError):
    """The repository, issue, options or configuration are wrong."""

    exit_code = 2


class SandboxError(CtxagentError):
    """The sandbox could not be built, or broke."""


class ImageMissingError(SandboxError):
    """The engine neither has the image nor can pull it."""


class PullLimitError(SandboxError):
    """The registry allows no more pulls for now."""


class ModelError(CtxagentError):
    """The model could not be reached, or refused to answer."""


class DiskFullError(CtxagentError):
    def __init__(self, where: str) -> None:
        super().__init__(
            f"The disk is full ({where}). Free some space, for example with `ctxagent clean`, "
            "or point CTXAGENT_HOME and --out at another disk."
        )


@contextmanager
def explained_os_errors() -> Iterator[None]:
    """Turn the operating system's refusals into errors with a cure."""
    try:
        yield
    except OSError as error:
        where = str(error.filename or error.strerror)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(where) from error
        if error.errno in _OF_A_PATH:
            raise InputError(f"Cannot use {where}: {error.strerror}. Check the path and its permissions.") from error
        raise
