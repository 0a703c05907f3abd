"""Choosing which API key goes to which server. Nothing here sends a request."""

import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import SecretStr

ANTHROPIC_HOST = "api.anthropic.com"
OPENAI_VARIABLE = "OPENAI_API_KEY"

# `main`: the server that the user chose for the model. `remembered`: the promoted policy's, which nobody named this
# time. `second`: one beside the main server, such as the judge's or the URL of a NAME@URL.
Role = Literal["main", "remembered", "second"]


class Provider(NamedTuple):
    """`hosts` matches a whole host name. `shape` matches the start of a key that only this provider issues."""

    name: str
    hosts: str
    variables: tuple[str, ...]
    shape: str | None = None


_OPENAI = Provider(
    "OpenAI", r"(\w+\.)?api\.openai\.com", (OPENAI_VARIABLE,), r"sk-(proj-|svcacct-|admin-|\w{20}T3BlbkFJ)"
)
PROVIDERS = (
    _OPENAI,
    Provider("Anthropic", re.escape(ANTHROPIC_HOST), ("ANTHROPIC_API_KEY",), "sk-ant-"),
    Provider("OpenRouter", r"(\w+\.)?openrouter\.ai", ("OPENROUTER_API_KEY",), "sk-or-"),
    Provider("Google", r"generativelanguage\.googleapis\.com", ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "AIza"),
    Provider("Groq", r"api\.groq\.com", ("GROQ_API_KEY",), "gsk_"),
    Provider("xAI", r"([\w-]+\.)?api\.x\.ai", ("XAI_API_KEY",), "xai-"),
    Provider("Cerebras", r"api\.cerebras\.ai", ("CEREBRAS_API_KEY",), "csk-"),
    Provider("Fireworks", r"api\.fireworks\.ai", ("FIREWORKS_API_KEY",), "fw_"),
    Provider("Perplexity", r"api\.perplexity\.ai", ("PERPLEXITY_API_KEY",), "pplx-"),
    Provider("NVIDIA", r"integrate\.api\.nvidia\.com", ("NVIDIA_API_KEY",), "nvapi-"),
    Provider("Hugging Face", r"router\.huggingface\.co|[\w.-]+\.endpoints\.huggingface\.cloud", (), "hf_"),
    Provider("Together", r"api\.together\.(xyz|ai)", ("TOGETHER_API_KEY",)),
    Provider("DeepSeek", r"api\.deepseek\.com", ("DEEPSEEK_API_KEY",)),
    Provider("Mistral", r"api\.mistral\.ai", ("MISTRAL_API_KEY",)),
    Provider("Moonshot", r"api\.moonshot\.(ai|cn)", ("MOONSHOT_API_KEY",)),
    Provider("DeepInfra", r"api\.deepinfra\.com", ("DEEPINFRA_API_KEY",)),
)
# Each customer of these providers has a host of their own, so a variable does not say which host its key is for.
_HOSTED_VARIABLES = {"router.huggingface.co": ("HF_TOKEN",)}


@dataclass(frozen=True)
class GivenKey:
    """`source` says where the user put it. `server` is the origin that it was given for, if one was named."""

    value: SecretStr
    source: str
    server: str | None = None


class KeyChoice(NamedTuple):
    """`advice` is for a server that answers 401: what was held back and why, and how to give a key."""

    key: SecretStr | None
    advice: str


def origin(url: str | None) -> str:
    """The scheme, host and port, which together say which server a URL names. Empty for a malformed URL."""
    try:
        parts = urlsplit((url or "").strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        return ""
    if not host:
        return ""
    host = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host.rstrip(".")
    is_usual_port = port in (None, {"http": 80, "https": 443}.get(parts.scheme))
    return f"{parts.scheme}://{host}" if is_usual_port else f"{parts.scheme}://{host}:{port}"


def choose_key(url: str | None, given: Sequence[GivenKey], environ: Mapping[str, str], role: Role) -> KeyChoice:
    """Pick the key for the server at `url`. `given` lists the user's keys, the one that takes precedence first."""
    server = origin(url)
    host = urlsplit(server).hostname or ""
    provider = next((each for each in PROVIDERS if re.fullmatch(each.hosts, host)), None)
    variables = provider.variables + _HOSTED_VARIABLES.get(host, ()) if provider else ()
    # OPENAI_API_KEY is in `given`, since people keep any server's key in it.
    providers_own = [
        GivenKey(SecretStr(environ[name]), name, server)
        for name in variables
        if name != OPENAI_VARIABLE and environ.get(name)
    ]
    named = [key for key in given if key.server == server and key.source != OPENAI_VARIABLE]
    cure = _cure(variables, role, has_given_keys=bool(given))
    held_back: list[str] = []
    for key in [*named, *providers_own, *given] if providers_own else given:
        if not (reason := next(_objections(key, server, provider, role), None)):
            return KeyChoice(key.value, " ".join([f"It was sent the key from {key.source}.", *held_back, cure]))
        held_back.append(f"The key from {key.source} was not sent, because {reason}.")
    return KeyChoice(None, " ".join([*dict.fromkeys(held_back), cure]))


def _objections(key: GivenKey, server: str, provider: Provider | None, role: Role) -> Iterator[str]:
    """The reasons not to send `key` to `server`."""
    text = key.value.get_secret_value().strip()
    issuer = next((each for each in PROVIDERS if each.shape and re.match(each.shape, text)), None)
    if key.server not in (None, server):
        yield f"it was given for {key.server or 'another server'}"
    if issuer and issuer != provider:
        # A gateway takes a provider's key: one that the key was given for, or the user's own in front of OpenAI.
        is_gateway = not provider and (key.server == server or (issuer == _OPENAI and _is_private(server)))
        if not is_gateway:
            yield f"it is a key of {issuer.name}'s"
    is_for_main_alone = role == "second" or (role == "remembered" and key.source == OPENAI_VARIABLE)
    if key.server is None and is_for_main_alone and not (issuer and issuer == provider):
        yield "it is only for the server that --base-url or the configuration names"


def _is_private(server: str) -> bool:
    try:
        return ipaddress.ip_address(urlsplit(server).hostname or "").is_private
    except ValueError:
        return False


def _cure(variables: Sequence[str], role: Role, *, has_given_keys: bool) -> str:
    if variables and variables[0] != OPENAI_VARIABLE:
        return f"Set {variables[0]} to a key that it accepts."
    if role == "second":
        return "Name a variable that holds its key, as in NAME@URL#VARIABLE. A judge takes CTXAGENT_JUDGE_API_KEY."
    if role == "main" and not has_given_keys:
        return "Set OPENAI_API_KEY to your key."
    return (
        "Give its URL and its key together: as CTXAGENT_MODEL_BASE_URL and CTXAGENT_MODEL_API_KEY, "
        "or as `base_url` and `api_key` under [model] in the configuration."
    )
