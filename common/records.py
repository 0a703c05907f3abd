"""Changed copies of frozen pydantic models."""

from typing import TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)


def updated(model: M, /, **fields: object) -> M:
    """A copy with other values. Unlike `model_copy`, it refuses a field that the model does not have."""
    if unknown := fields.keys() - type(model).model_fields.keys():
        raise TypeError(f"{type(model).__name__} has no field {min(unknown)}")
    return model.model_copy(update=fields)
