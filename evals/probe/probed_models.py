"""The models of a probe: how each is named, and how its stored answers are told apart from another's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notify
from ctxagent.common.records import updated
from ctxagent.models.connect import open_chat
from ctxagent.models.spec import file_stamps, model_of
from ctxagent.store.config import ModelConfig

Wanted = Literal["auto", "logits", "generate"]

_SETTINGS_THAT_CHANGE_NO_ANSWER = {"api_key", "actions", "prices", "retries", "request_timeout"}


@dataclass(frozen=True)
class ProbedModel:
    label: str
    config: ModelConfig
    wanted: Wanted

    @property
    def is_local(self) -> bool:
        return not self.config.base_url

    def fingerprint(self) -> str:
        """Digest all that decides the model's answers."""
        stamps = file_stamps(self.config.name) if self.is_local else []
        settings = self.config.model_dump(exclude=_SETTINGS_THAT_CHANGE_NO_ANSWER)
        return digest_of_value((settings, self.wanted, stamps), 24)


def read_probed_models(
    specs: Sequence[str], configure: Callable[[dict[str, Any]], ModelConfig], wanted: Wanted
) -> list[ProbedModel]:
    """Read the values of `--model`. Without any, the configured model is probed."""
    models = []
    for spec in dict.fromkeys(specs or [""]):
        config = model_of(spec, configure)
        if not config.base_url and not config.name:
            raise InputError("Name a model with --model: a Hugging Face name, a folder, or NAME@URL for a server.")
        if not config.base_url and wanted == "generate":
            raise InputError(
                f"{config.name} is local, and so is read by its logits. Serve it to use --method generate."
            )
        models.append(ProbedModel(config.name or "", config, wanted))
    return models


async def named(models: Sequence[ProbedModel], listener: Notify) -> list[ProbedModel]:
    """Fill in the server's own model where none was named, and give each a label that no other has."""
    resolved: list[ProbedModel] = []
    for model in models:
        config = model.config
        if not config.name:
            async with open_chat(config, listener) as chat:
                config = updated(config, name=chat.name)
        earlier = sum(each.config.name == config.name for each in resolved)
        label = f"{config.name} ({earlier + 1})" if earlier else f"{config.name}"
        resolved.append(replace(model, config=config, label=label))
    return resolved
