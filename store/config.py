"""Every setting, with its default. `docs/configuration.md` describes them."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_serializer,
)

from ctxagent.store.text import without_credentials

EvidenceMode = Literal["enforce", "warn", "off"]
JudgeMode = Literal["auto", "pointwise", "pairwise", "ranking", "scalar"]
Amount = Annotated[float, Field(gt=0, lt=1e9)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Prices(Section):
    """US dollars per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class ModelConfig(Section):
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

    @property
    def secrets(self) -> list[str]:
        return [self.api_key.get_secret_value()] if self.api_key else []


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
