"""Every setting, with its default. `make docs` writes their reference from here."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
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
PatchKind = Literal["fix", "change"]
Api = Literal["auto", "chat", "responses", "vllm", "anthropic"]
ActionForm = Literal["auto", "tools", "text"]
JudgeMode = Literal["auto", "pointwise", "pairwise", "ranking", "scalar"]
Amount = Annotated[float, Field(gt=0, lt=1e9)]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
# TOML lets a port or a switch be written without quotes.
PlainText = Annotated[
    str,
    BeforeValidator(lambda value: str(value).lower() if isinstance(value, int | float) else value),
    Field(max_length=20_000, pattern=r"^[^\x00]*$"),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Prices(Section):
    """What a model charges for its tokens."""

    input: Price
    """The price of a million input tokens, in US dollars."""
    output: Price
    """The price of a million output tokens, in US dollars."""
    cached_input: Price | None = None
    """The price of a million input tokens that are read from the cache. By default it is `input`."""
    cache_write: Price | None = None
    """The price of a million input tokens that are written to the cache. By default it is `input`."""


class ModelConfig(Section):
    """The model that solves issues, and how it is reached.

    In code, reach another server with `at`, which chooses the key anew.
    """

    base_url: str | None = None
    """The URL of the model's endpoint (`--base-url`). Without one, the model runs on this machine."""
    name: str | None = None
    """The model's name on the endpoint, or else a Hugging Face name or a folder (`--model`)."""
    api_key: SecretStr | None = None
    """The key for `base_url`. It is left out of trajectories and all output, if it has 8 characters or more."""
    api: Api = "auto"
    """How to talk to the endpoint (`--api`). `auto` detects it."""
    actions: ActionForm = "auto"
    """Whether the model acts through its own tool calls or writes its actions as text. `auto` takes the form that a
    policy was trained on, and else tool calls wherever the server or the chat template has them."""
    window: Annotated[int, Field(ge=1024)] | None = None
    """The model's context length, in tokens. By default the server is asked."""
    max_reply_tokens: PositiveInt | None = None
    """The most tokens in one reply. By default it is the server's own limit with OpenAI's APIs, 16,000 with
    Anthropic's, and 8,192 otherwise."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. By default it is the server's, or 0.3 for a model in this process."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of probability that nucleus sampling keeps. By default it is the server's."""
    seed: int | None = None
    """The sampling seed. Each try and each attempt derives its own seed from it."""
    extra: dict[str, Any] = {}
    """Fields to add to each request. `chat_template_kwargs` also reaches the chat template of a model in this
    process."""
    prices: Prices | None = None
    """The prices from which a run's cost is worked out. By default the server's are used, if it gives any."""
    retries: NonNegativeInt = 6
    """How often a failed request is tried again."""
    request_timeout: Amount = 600
    """The time limit for each try of a request, in seconds, up to the last byte of the reply."""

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
    """How the agent works, and its limits."""

    evidence: EvidenceMode = "enforce"
    """What happens to a change that lacks good evidence (`--evidence`): `enforce` undoes it, `warn` only records it,
    and `off` checks nothing."""
    kind: PatchKind = "fix"
    """What is asked for (`--kind`). A `fix` must be proven. A `change`, such as a refactor or new docs, needs no proof
    and must only break nothing."""
    prompt: Literal["auto", "full", "brief", "bare"] = "auto"
    """Which system prompt the model gets. `auto` picks `brief` for a window of 8,192 tokens or less, and `bare` is for
    a model that was trained on it."""
    tools: Literal["all", "bash"] = "all"
    """Which tools the model gets. `bash` offers only that tool and `submit`."""
    tries: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many times in all a run may start afresh until its proof holds (`--tries`)."""
    best_of: Annotated[int, Field(ge=1, le=64)] = 1
    """How many attempts run at once, of which the best is kept (`--best-of`)."""
    fold: bool = True
    """Whether old replies are folded away when the model's window is nearly full. If false, the run ends there."""
    redact: bool = False
    """Whether all that looks like a credential is hidden from the model, in the issue and in tool replies. The model
    then cannot edit such text."""
    max_steps: PositiveInt = 150
    """The most turns that the model gets in each try (`--max-steps`)."""
    max_tokens: PositiveInt | None = None
    """The run ends once the input and output of all requests add up to this many tokens (`--max-tokens`)."""
    max_cost: Amount | None = None
    """The run ends once it has cost this many US dollars (`--max-cost`). The model's prices must be known."""
    max_time: Amount | None = None
    """The run ends after this many seconds, not counting set-up (`--max-time`)."""
    max_repeats: Annotated[int, Field(ge=2)] = 6
    """The run ends when the model has gone through the same cycle of actions this many times."""
    max_output_chars: Annotated[int, Field(ge=500)] = 16_000
    """The most characters in one tool reply, and never more than half the window's number of tokens. The middle of a
    longer reply is left out."""
    command_timeout: Amount = 120
    """A command is killed after this many seconds, and the model sees its output so far (`--command-timeout`)."""
    max_command_timeout: Amount = 600
    """The most seconds that the model may ask for, for one command. It can always have `command_timeout`."""


class JudgeConfig(Section):
    """The model that judges whole runs. With neither `name` nor `base_url`, the policy's own model judges."""

    base_url: str | None = None
    """The URL of the judge's endpoint, or `local` to run the judge on this machine. By default it is the policy's."""
    name: str | None = None
    """The judge's model: a name on the endpoint, a Hugging Face name or a folder (`--judge`)."""
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """The key for the judge's own `base_url`. It is never stored."""
    api: Api = "auto"
    """How to talk to the judge's endpoint. `auto` detects it."""
    mode: JudgeMode = "auto"
    """How the judge is asked: to score one run (`pointwise`), to compare two (`pairwise`), to rank up to four
    (`ranking`), or through a trained scoring head (`scalar`)."""
    window: Annotated[int, Field(ge=1024)] | None = None
    """How many tokens the judge's prompt and reply may take together. By default it is the model's context length."""
    max_reply_tokens: Annotated[int, Field(ge=32)] | None = None
    """The most tokens in one reply. By default it is 2,048, or 256 in a window of 8k or less, and a chat server keeps
    its own limit."""
    temperature: NonNegativeFloat | None = None
    """The judge's sampling temperature. By default it is 0, unless the model refuses that."""
    constrain: bool = False
    """Whether a grammar holds the reply to its form, which helps small models. It works on vLLM and in this process."""
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The score that a run needs to be chosen for self-distillation. By default it is 7, and a scalar judge has
    none."""
    extra: dict[str, Any] = {}
    """Fields to add to each request. On vLLM and in this process, thinking is off unless `chat_template_kwargs` turns
    it on."""
    prices: Prices | None = None
    """The prices from which the judge's cost is worked out."""
    workers: Annotated[int, Field(ge=1, le=1024)] = 8
    """How many questions the judge is asked at once."""
    retries: NonNegativeInt = 3
    """How often a failed request is tried again."""
    request_timeout: Amount = 600
    """The time limit for each try of a request, in seconds."""

    @field_serializer("base_url", when_used="json-unless-none")
    def _storable(self, url: str) -> str:
        return without_credentials(url)


class SandboxConfig(Section):
    """The sandbox in which the model's commands run."""

    kind: Literal["auto", "docker", "bubblewrap"] = "auto"
    """The kind of sandbox (`--sandbox`). `auto` is Docker if an engine answers, and bubblewrap otherwise."""
    platform: str | None = None
    """The platform of Docker's images, such as `linux/amd64` (`--platform`)."""
    image_budget_gb: Amount = 60
    """The most gigabytes that the images which were pulled for tasks may take together."""
    memory_mb: Annotated[int, Field(ge=32)] = 4096
    """The memory limit for the model's commands, in megabytes. Set-up has no such limit."""
    max_processes: Annotated[int, Field(ge=16)] = 1024
    """The most processes in a sandbox. Docker counts threads too."""
    max_file_mb: PositiveInt = 2048
    """The largest file that a command may write, in megabytes."""
    setup_timeout: Amount = 1800
    """The time limit for installing the project's dependencies, in seconds."""
    mounts: list[str] = []
    """Folders of this machine that bubblewrap shows in the sandbox, read-only."""
    let_in: list[str] = []
    """Patterns of untracked files that are copied into the sandbox although they hold credentials (`--let-in`)."""
    history: bool = True
    """Whether git in the sandbox has the ancestors of your commit and their tags. If false, it has a single commit.
    The tasks of evaluation and training never have history."""


class EnvironmentConfig(Section):
    """What is installed for the project. A repository's `ctxagent.toml` may set this section."""

    image: str | None = None
    """A Docker image that has the project's tools (`--image`)."""
    setup: str | None = None
    """The command that installs the project's dependencies (`--setup`). It runs once, with network, and is cached."""
    setup_inputs: list[str] | None = None
    """Patterns, as in `.gitignore`, of the files that set-up depends on. A change in them runs set-up again."""
    # A version and never a path, since a repository may set it.
    python: Annotated[str, Field(pattern=r"^3\.\d+(\.\d+)?$")] | None = None
    """The Python version of the project's environment, such as `3.12` (`--python`)."""
    share: list[Literal["index", "proxy", "certificates"]] = ["index", "proxy", "certificates"]
    """Which of your package index, proxy and certificate settings the set-up command gets."""
    secrets: list[VariableName] = []
    """The names of environment variables that set-up gets (`--secret`). A repository's file can list them, but only you
    can grant them."""
    credentials: bool | None = None
    """Whether set-up also gets the passwords and tokens of your indexes and proxies, and your client certificate. By
    default it does only for your own checkout."""
    check: Literal["stop", "warn", "off"] = "stop"
    """What `solve` does if the tests cannot be collected after set-up. `stop` ends the run before the model is asked if
    the environment is to blame, and warns otherwise. `warn` always goes on, and `off` does not collect them."""
    variables: dict[VariableName, PlainText] = {}
    """Environment variables for the model's commands, the proof and the services. Values are plain text, in which
    nothing is expanded. The model can read them, and they are stored with the run."""
    services: list[Annotated[PlainText, Field(pattern=r"\S")]] = []
    """Commands that each start a service, such as a database, for as long as a sandbox lives."""
    service_timeout: Annotated[float, Field(gt=0, le=1800)] = 120
    """How many seconds a service may take to become ready."""

    def distrusted(self) -> Self:
        """For a set-up that came from someone else: it gets no credentials unless the user asked for that."""
        return updated(self, credentials=False) if self.credentials is None else self


class ChecksConfig(Section):
    """What a patch must not break. A repository's `ctxagent.toml` may set this section."""

    test: str | list[str] | None = None
    """The command that runs the project's existing tests, or a list of such commands. By default it is found from the
    project's files."""
    required: list[str] = []
    """Commands, such as linters, that must pass with the patch unless they already fail without it."""
    budget: Annotated[float, Field(ge=0, le=86_400)] = 300
    """How many seconds the existing tests may take. If they need more, those most likely to be affected run first.
    0 runs none of them."""


class ServeConfig(Section):
    """The vLLM server that ctxagent starts on this machine."""

    host: Literal["127.0.0.1", "0.0.0.0"] = "127.0.0.1"
    """The address that vLLM listens on. `0.0.0.0` needs the variable `VLLM_API_KEY`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port that vLLM listens on (`--port`). 0 picks a free one."""
    gpus: list[NonNegativeInt] = []
    """The numbers of the cards that vLLM uses. Several cards share the model by tensor parallelism."""
    gpu_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of each card's memory that vLLM may take. By default vLLM decides."""
    lora_rank: Annotated[int, Field(ge=0, le=512)] = 32
    """The rank of the largest adapter that the server takes. 0 turns off LoRA, and with it the serving of promoted
    policies."""
    retire_after: NonNegativeFloat = 12 * 3600
    """For how many seconds a replaced policy stays loaded, so that runs in progress can finish with it."""
    vllm_args: list[str] = []
    """More arguments for `vllm serve`."""
    start_timeout: Amount = 1800
    """How many seconds to wait for vLLM to start, the model's download included."""


class ShareConfig(Section):
    """Where runs are sent, so that another machine can train on them."""

    place: str | None = None
    """The folder or bucket URL that runs are sent to, for `nightly`. Without one, no run leaves the machine."""


class Config(Section):
    """All settings. Build one directly, or with `load_config` to read files and the environment too."""

    version: Literal[1] = 1
    """The version of the configuration file's format. It may be left out."""
    model: ModelConfig = ModelConfig()
    agent: AgentConfig = AgentConfig()
    judge: JudgeConfig = JudgeConfig()
    sandbox: SandboxConfig = SandboxConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    checks: ChecksConfig = ChecksConfig()
    serve: ServeConfig = ServeConfig()
    share: ShareConfig = ShareConfig()
