"""A vLLM server as the sampler: its adapters, and single completions."""

from pathlib import Path

from ctxagent.agent.policies.endpoint import Endpoint, Rejected
from ctxagent.agent.policies.token_policy import Sample, Sampling
from ctxagent.agent.policies.vllm import complete
from ctxagent.store.errors import ModelError


async def load_adapter(endpoint: Endpoint, name: str, folder: Path) -> None:
    """`name` must be new: vLLM's prefix cache is keyed by it, and would answer for the old weights."""
    try:
        await endpoint.request("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, plain=True)
    except Rejected as error:
        raise ModelError(
            f"{error} Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and a --max-lora-rank of at "
            f"least `lora.rank`, where it can read {folder.parent}."
        ) from None


async def unload_adapter(endpoint: Endpoint, name: str) -> None:
    await endpoint.request("unload_lora_adapter", {"lora_name": name}, retries=0, plain=True)


class ServerEngine:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def sample(self, prompt: list[int], sampling: Sampling) -> Sample:
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        answer = await complete(self._endpoint, self._model, prompt, sampling.limit, sampling.pattern, fields)
        return Sample(answer.ids, answer.logprobs)
