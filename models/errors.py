"""The ways in which asking a model fails. Callers tell them apart by type, and each message names a cure."""

from ctxagent.common.errors import ModelError


class WindowExceeded(ModelError):
    """The prompt does not fit the model's window. `said` quotes the server in brackets, if one said so."""

    def __init__(self, message: str = "", said: str = "") -> None:
        self.said = f" ({said})" if said else ""
        super().__init__(message or f"The prompt does not fit the model's window{self.said}. Use a larger model.")


class SuspectedOverflow(WindowExceeded):
    """The server refused the longest prompt yet, for no known reason. The message holds its own words."""


class ServerFailure(ModelError):
    """The server answered 500 until the retries were spent."""


class GarbledCall(ModelError):
    """The server could not read the tool call that the model wrote. Asked the same, the model may write it again."""


class Unreachable(ModelError):
    """The server could not be reached or sent no whole reply, and the retries are spent."""


class UnknownModel(ModelError):
    """The server has no model of this name."""


class Rejected(ModelError):
    """The server refused this request, and would again. `said` holds its own words."""

    def __init__(self, message: str, status: int, said: str) -> None:
        super().__init__(message)
        self.status = status
        self.said = said


class ToolsRejected(Rejected):
    """The server takes no tool calls."""


class ImagesRejected(Rejected):
    """The model takes no images, or not so many."""
