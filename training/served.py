"""A vLLM server as the sampler: single completions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ctxagent.agent.policies.endpoint import Endpoint, Rejected
from ctxagent.agent.policies.token_policy import Sample, Sampling
from ctxagent.agent.policies.vllm import complete
from ctxagent.store.errors import ModelError
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image

if TYPE_CHECKING:
    from ctxagent.agent.policies.image_tokens import ImageTokens


class ServerEngine:
    def __init__(self, endpoint: Endpoint, model: str, tokens: "ImageTokens | None" = None) -> None:
        self._endpoint = endpoint
        self._model = model
        self._tokens = tokens

    async def sample(self, prompt: list[int], sampling: Sampling, images: Sequence[Image] = ()) -> Sample:
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        if images and self._tokens:
            return await self._generate(prompt, sampling, fields, images, self._tokens)
        answer = await complete(self._endpoint, self._model, prompt, sampling.limit, sampling.pattern, fields)
        return Sample(answer.ids, answer.logprobs)

    async def _generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        fields: dict[str, Any],
        images: Sequence[Image],
        tokens: "ImageTokens",
    ) -> Sample:
        """The one route that takes token ids and images together."""
        limits = {"max_tokens": sampling.limit, "logprobs": 0, "logit_bias": tokens.never_sampled}
        grammar = {"structured_outputs": {"regex": sampling.pattern}} if sampling.pattern else {}
        body = {
            "model": self._model,
            "token_ids": tokens.collapsed(prompt, images),
            "content_parts": [{"type": "image_url", "url": data_url(image)} for image in images],
            "sampling_params": fields | limits | grammar,
            "return_token_ids": True,
        }
        try:
            answer = await self._endpoint.request("../inference/v1/generate", body)
            read, choice = answer["prompt_token_ids"], answer["choices"][0]
            sample = Sample(choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])
        except Rejected as error:
            if error.status != 404 or self._model in error.said:
                raise
            raise ModelError(
                f"{self._endpoint.name} cannot take images with token ids. Start vLLM with --enable-scale-out."
            ) from None
        except (LookupError, TypeError):
            raise ModelError("The server returned no token ids. Upgrade vLLM.") from None
        tokens.check_read(read, prompt)
        return sample
