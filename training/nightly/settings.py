"""Every setting of a night, and the presets. `make docs` writes their reference from here."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, ValidationError

from ctxagent.agent.prompts.briefing import prompt_style
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.common.text import without_credentials
from ctxagent.evals.tasks.making.repository import identifier
from ctxagent.evals.tasks.making.search import MIX
from ctxagent.models.adapters import STARTER, base_of
from ctxagent.models.connect import route
from ctxagent.models.gpus import gpus
from ctxagent.models.spec import model_of
from ctxagent.models.trained import for_remembered_server
from ctxagent.sandbox.checkout import is_url
from ctxagent.store.config import Amount, ModelConfig, Prices, Section
from ctxagent.store.config_sources import load_config, merge_settings, with_policy_config
from ctxagent.store.registry import Registry
from ctxagent.store.task import TaskKind
from ctxagent.training.presets import NIGHTLY_PRESETS, load_preset
from ctxagent.training.recipe import Recipe, Share, check_recipe

WEBHOOK_VARIABLE = "CTXAGENT_NIGHTLY_WEBHOOK"
PRESETS = ("smoke", "cpu", "gpu")

_INCIDENTAL = {"hours", "webhook", "gpus", "gpu_share", "keep_work", "keep_data", "keep_policies"}


class NightlyConfig(Section):
    """What a night trains on, what it may use, and what it keeps."""

    repos: list[str] = []
    """The repositories to train on, as folders or git URLs (`--repo`)."""
    hours: Annotated[float, Field(gt=0, le=1000)] = 8
    """The time budget of a night, in hours (`--hours`)."""
    tasks: PositiveInt = 100
    """How many new training tasks a night makes, shared equally among the repositories."""
    kinds: Annotated[list[TaskKind], Field(min_length=1)] = list(MIX)
    """The kinds of task that are made. A night favours those that the policy solves about half the time."""
    task_files: list[str] = []
    """Files or data sets of your own tasks, which are trained on beside those that a night makes."""
    issue_writer: str = "policy"
    """The model that rewrites the tasks' issues: `policy` if the night has a server, `none`, or `NAME@URL`."""
    teacher: str | None = None
    """A stronger model, as `NAME@URL`, that attempts the tasks which the policy never solves. It is sent your code."""
    teacher_cost: Amount = 20
    """The most US dollars that the teacher may cost in one night."""
    teacher_task_cost: Amount = 1
    """The teacher's attempt at one task ends once it has cost this many US dollars."""
    teacher_prices: Prices | None = None
    """The teacher's prices, if its server gives none."""
    always_train: bool = False
    """Whether a night trains even if it has too few held-out functions to promote, or no task with headroom."""
    per_function: Annotated[int, Field(ge=1, le=10)] = 4
    """How many bugs are put into one function before the next has its turn."""
    test_cmd: str | None = None
    """The command that runs a repository's tests, as for `tasks make`. By default it is pytest."""
    attempts: Annotated[int, Field(ge=2, le=64)] = 4
    """The number of rollouts at each training task."""
    replay: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of the training data that comes from earlier nights."""
    pair_tokens: Annotated[int, Field(ge=256)] = 16_000
    """The most tokens in one contrastive pair."""
    judge: bool = False
    """Whether the judge picks among real runs that have no feedback. It has no say in promotion."""
    gpus: list[NonNegativeInt] = []
    """The numbers of the cards that training uses."""
    gpu_share: Share | None = None
    """A cap on the share of each card's memory that training takes."""
    webhook: SecretStr | None = None
    """A URL that is told how each night went, in place of the variable `CTXAGENT_NIGHTLY_WEBHOOK`."""
    keep_work: PositiveInt = 3
    """How many of the latest nights keep their checkpoints and evaluation runs. Older ones are deleted."""
    keep_data: PositiveInt = 30
    """How many of the latest nights keep their runs and pairs. Older ones are deleted."""
    keep_policies: PositiveInt = 10
    """How many of the latest versions keep their weights. Older ones lose them, unless they are still in use."""


class PromotionConfig(Section):
    """The test that a candidate must pass to be promoted."""

    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The highest chance, over all of `nights` nights, of promoting a policy that is no better."""
    nights: PositiveInt = 30
    """The number of nights that share `alpha`. Each night's candidate is tested at `alpha / nights`."""
    tolerance: Annotated[float, Field(ge=0, le=1)] = 0.05
    """A version is promoted only once a fall of more than this is ruled out on each of the other measures."""
    splits: Annotated[list[Literal["dev", "test"]], Field(min_length=1)] | None = None
    """The splits that the held-out tasks come from. By default that is `dev`, and `test` too if `dev` has fewer than 30
    functions. Using `test` leaves you no untouched split for a final score."""
    tasks: PositiveInt = 200
    """The number of held-out tasks. They are spread over as many functions as there are."""
    attempts: Annotated[int, Field(ge=1, le=64)] = 4
    """How often the candidate and the served policy each attempt a held-out task."""
    max_steps: PositiveInt | None = None
    """A lower limit on the steps of each attempt, which makes the test cheaper. By default it is the served limit."""
    general: str = "practice"
    """The task file or data set on which general skill must not fall. Its tasks are copied once, so that they stay
    fixed."""
    general_tasks: PositiveInt = 60
    """How many of the first tasks of `general` are used."""
    probe_pairs: PositiveInt = 200
    """The number of held-out pairs on which selection accuracy is measured."""

    @property
    def threshold(self) -> float:
        """Each candidate's share of `alpha`. Bonferroni's bound holds however the nights depend on each other."""
        return self.alpha / self.nights

    def share_spent(self, look: int) -> float:
        """Give the share of the threshold that the sign-flip test may have spent on a version by its look 0, 1, ...

        Most versions are measured on one night only, so the first look gets half. The other nights share the rest.
        """
        return 1 if look >= self.nights - 1 else (1 + look / (self.nights - 1)) / 2

    @property
    def least_functions(self) -> int:
        """The fewest held-out functions with which a gain on every one would pass on the first night."""
        return math.ceil(-math.log2(self.share_spent(0) * self.threshold))


class NightSettings(Recipe):
    """Those of training, and the night's own. `model.name` is the policy before any promotion."""

    nightly: NightlyConfig = NightlyConfig()
    gate: PromotionConfig = PromotionConfig()

    def recipe(self, **sections: Mapping[str, Any]) -> Recipe:
        """Return training's settings alone, with these keys of these sections changed."""
        own = {name: getattr(self, name) for name in Recipe.model_fields}
        return Recipe(**own | {name: updated(own[name], **keys) for name, keys in sections.items()})

    def decisive_settings(self) -> dict[str, Any]:
        """Return the settings that must not change while a night is unfinished."""
        nightly = self.nightly.model_dump(mode="json", exclude=_INCIDENTAL) | {"repos": self.shown_repos}
        nightly |= {"teacher": _shown(self.nightly.teacher), "issue_writer": _shown(self.nightly.issue_writer)}
        return self.recipe().decisive_settings() | {"nightly": nightly, "gate": self.gate.model_dump(mode="json")}

    @property
    def pair_tokens(self) -> int:
        return min(self.nightly.pair_tokens, self.train.max_tokens)

    @property
    def shown_repos(self) -> list[str]:
        return [without_credentials(repo) for repo in self.nightly.repos]


def load_settings(preset: str | None, file: Path | None, overrides: Mapping[str, Any]) -> NightSettings:
    """The preset, then `file`, then `overrides`. The preset is `gpu` by default if there is one."""
    preset = preset or ("gpu" if gpus() else "cpu")
    webhook = {"nightly": {"webhook": os.environ.get(WEBHOOK_VARIABLE) or None}}
    settings = load_preset(NightSettings, NIGHTLY_PRESETS, preset, file, merge_settings(webhook, overrides))
    _check(settings)
    is_named = "name" in merge_settings({}, overrides).get("model", {})
    is_chosen = is_named or preset == "smoke"  # That night is too small to promote anything.
    if settings.model.name == "starter" and not is_chosen and route(ModelConfig()) == "gpu":
        raise InputError(
            "On this machine `solve` uses a GPU model, which a promoted starter policy would replace. "
            "Use --preset gpu, or pass --model starter with a CTXAGENT_HOME of its own."
        )
    name = str(_starter()) if settings.model.name == "starter" else settings.model.name or ""
    name = str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name
    agent = with_policy_config(settings, folder).agent
    # With `auto`, training and the evaluation could see different prompts, since their windows differ.
    fixed = {"prompt": prompt_style(agent, settings.train.max_tokens), "tries": 1, "best_of": 1, "redact": True}
    repos = list(dict.fromkeys(r if is_url(r) else str(Path(r).expanduser().resolve()) for r in settings.nightly.repos))
    files = [
        os.path.abspath(file) if os.path.isfile(file) else file
        for file in map(os.path.expanduser, settings.nightly.task_files)
    ]
    model = settings.model if settings.model.base_url else for_remembered_server(settings.model)
    return updated(
        settings,
        model=updated(model, name=name),
        agent=updated(agent, **fixed),
        judge=settings.judge if settings.judge.model_fields_set else load_config().judge,
        nightly=updated(settings.nightly, repos=repos, task_files=files),
    )


def _starter() -> Path:
    """Find the starter policy. If the served one comes from a starter on another base, take the stored copy of that."""
    registry = Registry()
    current = registry.promotions().current
    root = current and registry.lineage(current.policy).root
    if root and Path((stored := registry.lineage(root)).source).parts[-2:] == STARTER.parts[-2:]:
        return STARTER if stored.base == base_of(str(STARTER)) else registry.folder(root)
    return STARTER


def as_begun(settings: NightSettings, stored: Mapping[str, Any]) -> NightSettings:
    """Let a night that the first release began end as it would have, with its values for what is now automatic."""
    if "kinds" in stored.get("nightly", {"kinds": []}):
        return settings
    selection, gate = settings.selection, settings.gate
    return updated(
        settings,
        selection=updated(selection, weight=stored["selection"]["weight"]) if selection.weight == "auto" else selection,
        gate=updated(gate, splits=gate.splits or stored["gate"]["splits"]),
    )


def same_settings(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Compare two nights' `settings`. One that an earlier release did not have makes no difference."""

    def completed(settings: Mapping[str, Any]) -> object:
        sections = {name: keys | settings.get(name, {}) for name, keys in now.items() if name != "candidate"}
        return NightSettings.model_validate(sections).decisive_settings(), settings.get("candidate")

    try:
        return completed(stored) == completed(now)
    except ValidationError:
        return False


def check_repos(settings: NightSettings) -> None:
    for repo in settings.nightly.repos:
        if not is_url(repo) and not os.path.isdir(repo):
            raise InputError(f"The repository {repo} does not exist, or is no folder. Give a folder, or a git URL.")


def named_model(spec: str, **fields: Any) -> ModelConfig:
    """Give the settings of a teacher or an issue writer. It shares neither the policy's settings nor its key."""
    return model_of(spec, lambda named: ModelConfig(**named, **fields))


def _shown(spec: str | None) -> str | None:
    return spec and re.sub(r"(?i)(?<=@)https?://.*", lambda url: without_credentials(url[0], query_mark=""), spec)


def repo_name(repo: str) -> str:
    """Name a repository as `tasks make` does."""
    last = re.split("[/:]", repo.rstrip("/"))[-1]
    return identifier(last.removesuffix(".git") if is_url(repo) else last)


def _check(settings: NightSettings) -> None:
    nightly, data = settings.nightly, settings.data
    if not nightly.repos:
        raise InputError("Name a repository, as in `ctxagent nightly --repo .`")
    if not settings.lora.rank:
        raise InputError(
            "A night trains an adapter, since only that can be swapped into a running server. Set `lora.rank`."
        )
    if not settings.uses_tasks:
        raise InputError("A night trains on rollouts. Choose a `train.method` other than `sft`.")
    if data.tasks or data.pairs or data.runs:
        raise InputError("A night makes its own data. Drop the `data` settings, or use `ctxagent train`.")
    if settings.rollouts.sampler == "colocate":
        raise InputError(
            "A night samples from the server that it promotes to. Set `rollouts.sampler` to `server` or `local`."
        )
    if settings.launch.machines > 1:
        raise InputError("A night trains on one machine. Drop `launch.machines`.")
    writer = None if nightly.issue_writer in ("policy", "none") else nightly.issue_writer
    for name, spec in {"teacher": nightly.teacher, "issue_writer": writer}.items():
        if spec and not named_model(spec).base_url:
            raise InputError(
                f"`nightly.{name}` must name a model at an endpoint, as NAME@URL or NAME@URL#KEY_VARIABLE."
            )
    if settings.rollouts.reward:
        from ctxagent.training.rl.reward import load_reward  # Late, since it brings the grounding score with it.

        load_reward(settings.rollouts.reward)
    if nightly.webhook and not nightly.webhook.get_secret_value().startswith(("http://", "https://")):
        raise InputError("The webhook must be an http:// or https:// URL.")
    check_recipe(settings.recipe(model={"base_url": "found later"}, rollouts={"sampler": "server"}))
