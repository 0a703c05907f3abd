"""Every setting, with its default. `docs/configuration.md` describes them."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    field_serializer,
)

from ctxagent.common.records import updated
from ctxagent.common.text import url_secrets, without_credentials
from ctxagent.store.keys import GivenKey, Role, choose_key, origin

EvidenceMode = Literal["enforce", "warn", "off"]
JudgeMode = Literal["auto", "pointwise", "pairwise", "ranking", "scalar"]
Amount = Annotated[float, Field(gt=0, lt=1e9)]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Prices(Section):
    """US dollars per million tokens."""

    input: Price
    output: Price
    cached_input: Price | None = None
    cache_write: Price | None = None


class ModelConfig(Section):
    """`api_key` is the key for `base_url`. To reach another server use `at`, which chooses the key anew."""

    base_url: str | None = None
    name: str | None = None
    api_key: SecretStr | None = None
    api: Literal["auto", "chat", "vllm", "anthropic"] = "auto"
    actions: Literal["auto", "tools", "text"] = "auto"
    window: Annotated[int, Field(ge=1024)] | None = None
    max_reply_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    extra: dict[str, Any] = {}
    prices: Prices | None = None
    retries: NonNegativeInt = 6
    request_timeout: Amount = 600

    _given_keys: tuple[GivenKey, ...] = PrivateAttr(default=())
    _key_advice: str = PrivateAttr(default="")

    @field_serializer("base_url", when_used="json-unless-none")
    def _storable(self, url: str) -> str:
        return without_credentials(url)

    @property
    def key(self) -> str:
        """The text that is sent as the key, or an empty one."""
        return self.api_key.get_secret_value().strip() if self.api_key else ""

    @property
    def key_advice(self) -> str:
        """What to tell the user if the server refuses the request for its key."""
        return self._key_advice or choose_key(self.base_url, (), {}, "main").advice

    @property
    def secrets(self) -> list[str]:
        """The values that must appear in no record and no output."""
        held = [self.api_key] if self.base_url else [self.api_key, *(key.value for key in self._given_keys)]
        keys = [key.get_secret_value().strip() for key in held if key]
        return list(dict.fromkeys([*keys, *url_secrets(self.base_url or "")]))

    def at(self, url: str | None, role: Role = "second", key: GivenKey | None = None) -> Self:
        """The same settings for the server at `url`, with the key that may go there. `key` comes before others."""
        if not key and self.api_key and self.base_url and origin(url) == origin(self.base_url):
            return updated(self, base_url=url)
        given = self._given_keys
        if self.api_key and not given:  # It was built in code, and not by `load_config`.
            given = (GivenKey(self.api_key, "`model.api_key`", origin(self.base_url) if self.base_url else None),)
        return updated(self, base_url=url).with_keys((key, *given) if key else given, role)

    def server_only(self) -> Self:
        """The URL and its key, with every other setting at its default."""
        bare = type(self)(base_url=self.base_url, api_key=self.api_key)
        bare._key_advice = self._key_advice
        return bare

    def with_keys(self, given: tuple[GivenKey, ...], role: Role, for_others: tuple[GivenKey, ...] = ()) -> Self:
        """Choose `api_key` from the keys that the user gave. Those `for_others` are only kept for `at`."""
        choice = choose_key(self.base_url, given, os.environ, role)
        chosen = updated(self, api_key=choice.key)
        chosen._given_keys, chosen._key_advice = given + for_others, choice.advice
        return chosen


class AgentConfig(Section):
    evidence: EvidenceMode = "enforce"
    prompt: Literal["auto", "full", "brief", "bare"] = "auto"
    tools: Literal["all", "bash"] = "all"
    tries: Annotated[int, Field(ge=1, le=1000)] = 1
    best_of: Annotated[int, Field(ge=1, le=64)] = 1
    fold: bool = True
    redact: bool = False
    max_steps: PositiveInt = 150
    max_tokens: PositiveInt | None = None
    max_cost: Amount | None = None
    max_time: Amount | None = None
    max_repeats: Annotated[int, Field(ge=2)] = 6
    max_output_chars: Annotated[int, Field(ge=500)] = 16_000
    command_timeout: Amount = 120


class JudgeConfig(Section):
    """With neither `name` nor `base_url`, the policy's own model judges. `api_key` is for `base_url` alone."""

    base_url: str | None = None
    name: str | None = None
    api_key: SecretStr | None = Field(default=None, exclude=True)
    api: Literal["auto", "chat", "vllm", "anthropic"] = "auto"
    mode: JudgeMode = "auto"
    window: Annotated[int, Field(ge=1024)] | None = None
    max_reply_tokens: Annotated[int, Field(ge=32)] | None = None
    temperature: NonNegativeFloat | None = None
    constrain: bool = False
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    extra: dict[str, Any] = {}
    prices: Prices | None = None
    workers: Annotated[int, Field(ge=1, le=1024)] = 8
    retries: NonNegativeInt = 3
    request_timeout: Amount = 600

    @field_serializer("base_url", when_used="json-unless-none")
    def _storable(self, url: str) -> str:
        return without_credentials(url)


class SandboxConfig(Section):
    kind: Literal["auto", "docker", "bubblewrap"] = "auto"
    platform: str | None = None
    memory_mb: Annotated[int, Field(ge=32)] = 4096
    max_processes: Annotated[int, Field(ge=16)] = 1024
    max_file_mb: PositiveInt = 2048
    setup_timeout: Amount = 1800
    mounts: list[str] = []
    let_in: list[str] = []


class EnvironmentConfig(Section):
    """The one section that a file inside the repository may set."""

    image: str | None = None
    setup: str | None = None
    setup_inputs: list[str] | None = None
    # A version and never a path, since a repository may set it.
    python: Annotated[str, Field(pattern=r"^3\.\d+(\.\d+)?$")] | None = None
    share: list[Literal["index", "proxy", "certificates"]] = ["index", "proxy", "certificates"]
    secrets: list[VariableName] = []
    credentials: bool | None = None
    """Whether what is shared comes with its passwords. Unless the user says, it does for their own checkout alone."""

    def distrusted(self) -> Self:
        """For a set-up that came from someone else: it gets no credentials unless the user asked for that."""
        return updated(self, credentials=False) if self.credentials is None else self


class ServeConfig(Section):
    host: Literal["127.0.0.1", "0.0.0.0"] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    gpus: list[NonNegativeInt] = []
    gpu_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    lora_rank: Annotated[int, Field(ge=0, le=512)] = 32
    retire_after: NonNegativeFloat = 12 * 3600
    vllm_args: list[str] = []
    start_timeout: Amount = 1800


class ShareConfig(Section):
    """A folder, or a bucket's URL. Without one, no run leaves the machine."""

    place: str | None = None


class Config(Section):
    """All settings. Build one directly, or with `load_config` to read files and the environment too."""

    version: Literal[1] = 1
    model: ModelConfig = ModelConfig()
    agent: AgentConfig = AgentConfig()
    judge: JudgeConfig = JudgeConfig()
    sandbox: SandboxConfig = SandboxConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    serve: ServeConfig = ServeConfig()
    share: ShareConfig = ShareConfig()
