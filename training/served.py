"""A vLLM server as the sampler: single completions."""

from ctxagent.agent.policies.endpoint import Endpoint
from ctxagent.agent.policies.token_policy import Sample, Sampling
from ctxagent.agent.policies.vllm import complete


class ServerEngine:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def sample(self, prompt: list[int], sampling: Sampling, images: object = ()) -> Sample:
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        answer = await complete(self._endpoint, self._model, prompt, sampling.limit, sampling.pattern, fields)
        return Sample(answer.ids, answer.logprobs)
