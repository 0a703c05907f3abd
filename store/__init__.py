"""Typed records, configuration, and where they are kept."""

from ctxagent.common.errors import CtxagentError, InputError, ModelError, SandboxError
from ctxagent.store.config import Config
from ctxagent.store.config_sources import load_config
from ctxagent.store.trajectory_file import Trajectory, read_trajectory

__all__ = [
    "Config",
    "CtxagentError",
    "InputError",
    "ModelError",
    "SandboxError",
    "Trajectory",
    "load_config",
    "read_trajectory",
]
