"""mini-swe-agent, with its own SWE-bench prompts, in our sandbox and against our endpoint."""

import asyncio
import contextlib
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

from ctxagent.common.errors import CtxagentError, ModelError
from ctxagent.common.extras import optional
from ctxagent.common.files import write_atomically
from ctxagent.common.text import redact, redacted_json, shortened, without_credentials
from ctxagent.evals.batch.folder import MINI_TRAJECTORY_NAME
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.workspace import MAX_COMMAND_BYTES, Workspace
from ctxagent.store.config import Config
from ctxagent.store.evaluation import Effort
from ctxagent.store.trajectory import Usage

_SUBMISSION = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_MAX_OUTPUT_BYTES = 4 << 20


def load() -> Any:
    """Import mini-swe-agent with its start-up noise and downloads turned off. The first call is slow."""
    os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or litellm downloads its price table.
    optional("litellm", "baseline").suppress_debug_info = True  # type: ignore[attr-defined]
    for module in ("agents.default", "models.litellm_model", "exceptions"):
        optional(f"minisweagent.{module}", "baseline")
    logging.getLogger("litellm_model").setLevel(logging.ERROR)
    return optional("minisweagent", "baseline")


async def run_mini(
    issue: str, environment: Environment, config: Config, model: str, folder: Path
) -> tuple[str, Effort]:
    """Run mini-swe-agent on an issue. The patch is what it submits: nothing, if it reaches a limit first."""
    mini, began = load(), time.monotonic()
    os.environ["MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT"] = str(config.model.retries + 1)
    text = resources.files(mini).joinpath("config/benchmarks/swebench.yaml").read_text()
    defaults = optional("yaml", "baseline").safe_load(text)
    request: dict[str, Any] = {"api_base": config.model.base_url, "api_key": config.model.key or "none"}
    request["timeout"] = config.model.request_timeout
    request |= config.model.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True) | config.model.extra
    own = {"model_name": f"openai/{model}", "cost_tracking": "ignore_errors"}
    own["model_kwargs"] = defaults["model"]["model_kwargs"] | request
    limits = {
        "step_limit": config.agent.max_steps,
        "cost_limit": 0,
        "wall_time_limit_seconds": int(config.agent.max_time or 0),
    }
    async with await Workspace.start(environment) as workspace:
        shell = _Shell(workspace, config.agent.command_timeout)
        language_model = mini.models.litellm_model.LitellmModel(**defaults["model"] | own)
        agent = mini.agents.default.DefaultAgent(language_model, shell, **defaults["agent"] | limits)
        thread = ThreadPoolExecutor(1)  # The default pool would cap how many episodes run at once.
        try:
            ending = await asyncio.get_running_loop().run_in_executor(thread, agent.run, issue)
        except CtxagentError:
            raise
        except Exception as error:
            ending = _ending_after(error, config)
        finally:
            shell.closed = True
            thread.shutdown(wait=False)
            with contextlib.suppress(RuntimeError):  # If cancelled, the thread may still be adding a message.
                record = redacted_json(_plain(agent.serialize()), config.model.secrets)
                write_atomically(folder / MINI_TRAJECTORY_NAME, record.encode())
    counts = [(message.get("extra", {}).get("response") or {}).get("usage") or {} for message in agent.messages]
    usage = Usage(
        **{key: sum(count.get(key) or 0 for count in counts) for key in ("prompt_tokens", "completion_tokens")}
    )
    return ending.get("submission") or "", Effort(steps=agent.n_calls, usage=usage, seconds=time.monotonic() - began)


def _ending_after(error: Exception, config: Config) -> dict[str, Any]:
    """Treat a full window as mini's own failure, since it does not fold its history. Raise for the rest."""
    if "ContextWindow" in type(error).__name__:
        return {}
    said = shortened(redact(without_credentials(" ".join(str(error).split())), config.model.secrets), 300)
    raise ModelError(f"mini-swe-agent stopped on {type(error).__name__}: {said}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: without_credentials(str(item)) if key == "api_base" else _plain(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else str(value)


class _Shell:
    """mini's `Environment`. It is called from mini's thread."""

    def __init__(self, workspace: Workspace, timeout: float) -> None:
        self._workspace = workspace
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self.closed = False

    def execute(self, action: dict[str, Any], cwd: str = "") -> dict[str, Any]:
        if self.closed:
            raise asyncio.CancelledError
        command = str(action.get("command", ""))
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            return {"output": "", "returncode": -1, "exception_info": "The command is too long, or holds a NUL."}
        running = self._workspace.run(command, timeout=self._timeout, max_output=_MAX_OUTPUT_BYTES, raw=True)
        outcome = asyncio.run_coroutine_threadsafe(running, self._loop).result()
        first, _, rest = outcome.output.lstrip().partition("\n")
        if first.strip() == _SUBMISSION and outcome.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise load().exceptions.Submitted({"role": "exit", "content": rest, "extra": extra})
        killed = f"The command was killed at the {outcome.limit} limit." if outcome.limit else ""
        return {"output": outcome.output, "returncode": outcome.exit_code, "exception_info": killed}

    def get_template_vars(self) -> dict[str, Any]:
        return {}

    def serialize(self) -> dict[str, Any]:
        return {"info": {"config": {"environment_type": "ctxagent"}}}
