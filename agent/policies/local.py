"""A small model in this process, with constrained decoding. The only module here that imports torch."""

import asyncio
import inspect
import threading
from pathlib import Path
from typing import Any, Self

import jinja2
import llguidance
import llguidance.hf
import torch
import transformers

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.token_prompt import Messages, PromptBuilder, reply_room
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.errors import ModelError
from ctxagent.store.text import shortened
from ctxagent.store.trajectory import Turn, Usage

DEFAULT_TEMPERATURE = 0.3
_PREFILL_CHUNK = 256  # Small enough to notice Ctrl-C between chunks.


class LocalPolicy:
    kind = "local"
    sees_images = False

    def __init__(self, name: str, config: ModelConfig, sampler: "_Sampler", prompts: PromptBuilder) -> None:
        self._config = config
        self._sampler = sampler
        self._prompts = prompts
        self.model = name
        self.window: int | None = config.window or sampler.window
        self.prices: Prices | None = None

    @classmethod
    async def create(cls, name: str, config: ModelConfig) -> Self:
        model, tokenizer = load_model(name)
        prompts = await PromptBuilder.create(LocalTokenizer(tokenizer, config.extra.get("chat_template_kwargs", {})))
        return cls(name, config, _Sampler(model, tokenizer, config), prompts)

    async def act(self, history: History) -> Turn:
        prompt = await self._prompts.build(history)
        limit = reply_room(prompt, self.window, self._config.max_reply_tokens)
        pattern = text_form.turn_grammar(history)
        stop = threading.Event()
        try:
            sampled, logprobs, reused = await asyncio.to_thread(self._sampler.sample, prompt.ids, pattern, limit, stop)
        finally:
            stop.set()
        text = self._sampler.decode(sampled)
        return Turn(
            text=text,
            calls=text_form.parse_calls(text),
            form="text",
            tokens=prompt.with_sample(sampled, logprobs),
            cut_short=len(sampled) == limit,
            usage=Usage(prompt_tokens=len(prompt.ids), cached_tokens=reused, completion_tokens=len(sampled)),
        )


class LocalTokenizer:
    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options

    async def encode(self, text: str) -> list[tuple[int, str]]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return list(zip(ids, self._tokenizer.convert_ids_to_tokens(ids), strict=True))

    async def render(self, messages: Messages) -> str | None:
        template = self._tokenizer.apply_chat_template
        try:
            return str(template(messages, tokenize=False, add_generation_prompt=True, **self._options))
        except (ValueError, jinja2.TemplateError):
            return None


class _Sampler:
    """Keeps the key-value cache of its last sequence, and computes only what a prompt adds to that."""

    def __init__(self, model: Any, tokenizer: Any, config: ModelConfig) -> None:
        self.window: int = model.config.get_text_config().max_position_embeddings
        self._model = model
        self._tokenizer = tokenizer
        self._vocabulary = llguidance.hf.from_tokenizer(tokenizer)
        self._temperature = DEFAULT_TEMPERATURE if config.temperature is None else config.temperature
        self._top_p = transformers.TopPLogitsWarper(config.top_p or 1.0)
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if config.seed is None else config.seed)
        self._lock = threading.Lock()
        # transformers renamed it within version 5.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache: Any = None
        self._cached: list[int] = []

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def sample(
        self, prompt: list[int], pattern: str, limit: int, stop: threading.Event
    ) -> tuple[list[int], list[float], int]:
        """The sampled ids, their log-probabilities before temperature and grammar, and how many ids were cached."""
        matcher = llguidance.LLMatcher(self._vocabulary, llguidance.LLMatcher.grammar_from_regex(pattern))
        sampled: list[int] = []
        logprobs: list[float] = []
        with self._lock, torch.inference_mode():
            reused = self._rewind(prompt)
            pending = prompt[reused:]
            while len(sampled) < limit and not stop.is_set():
                logits = self._extend(pending[:_PREFILL_CHUNK])
                if pending := pending[_PREFILL_CHUNK:]:
                    continue
                token = self._draw(logits, matcher)
                sampled.append(token)
                logprobs.append(float(logits.log_softmax(-1)[token]))
                if token == self._vocabulary.eos_token:
                    break
                matcher.consume_token(token)
                pending = [token]
        return sampled, logprobs, reused

    def _rewind(self, prompt: list[int]) -> int:
        """Not every architecture's cache can be cut back, so a prompt that departs from it starts afresh."""
        if len(prompt) <= len(self._cached) or prompt[: len(self._cached)] != self._cached:
            self._cache, self._cached = None, []
        return len(self._cached)

    def _extend(self, ids: list[int]) -> torch.Tensor:
        output = self._model(torch.tensor([ids]), use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache})
        self._cache = getattr(output, self._cache_name)
        self._cached += ids
        logits: torch.Tensor = output.logits[0, -1]
        return logits

    def _draw(self, logits: torch.Tensor, matcher: llguidance.LLMatcher) -> int:
        if matcher.is_error():
            raise ModelError(f"Constrained decoding failed with this model's tokenizer: {matcher.get_error()}")
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        size = min(len(allowed), len(logits))
        scores = logits[:size].masked_fill(~allowed[:size], -torch.inf)
        if self._temperature == 0:
            return int(scores.argmax())
        scores = self._top_p(None, scores[None] / self._temperature)[0]
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))


def load_model(name: str) -> tuple[Any, Any]:
    """A model from the Hub or a folder, or a PEFT adapter on its base. On a CPU, fp32 is far faster than bf16."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
        adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
        has_own_tokenizer = adapter is None or Path(place, "tokenizer_config.json").exists()
        source = place if has_own_tokenizer or adapter is None else adapter.base_model_name_or_path
        return model.eval(), transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Could not load the model `{name}` ({shortened(str(error).splitlines()[0], 200)}). "
            "Give a Hugging Face name or a folder; for a model on a server, pass --base-url too."
        ) from None
