"""The environment of a replay. The run says what it had, and the reviewer says what may be done to get that."""

import asyncio
import contextlib
import shlex
from dataclasses import replace

from ctxagent.agent.events import Listener
from ctxagent.agent.verify.record import Session, StoredRun, stored_section
from ctxagent.agent.verify.tree import Tree
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.text import shortened
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.python import looks_like_python
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe, choose_recipe
from ctxagent.store.config import Config
from ctxagent.store.config_sources import validated, with_repo_config


async def open_environment(
    stack: contextlib.ExitStack, tree: Tree, run: StoredRun, config: Config, allow_setup: bool, listener: Listener
) -> tuple[Environment, str]:
    """With its description. Mounts, limits, secrets and the kind of sandbox come from `config` alone."""
    recipe = await asyncio.to_thread(_recipe, tree, run, config, allow_setup)
    backend = await asyncio.to_thread(open_backend, config.sandbox, recipe.config.image)
    stack.callback(backend.close)
    environment = await backend.prepare(tree.snapshot, recipe, lambda text: listener(Notice(text, transient=True)))
    stack.callback(environment.close)
    for warning in environment.warnings:
        listener(Notice(f"Warning: {warning}"))
    image, setup = recipe.config.image, recipe.config.setup
    parts = [backend.name, image and f"image {image}", setup and f"set-up `{shortened(setup, 2000)}`"]
    # Either can change what a proof does, so the reviewer should see them.
    parts += [f"service `{shortened(command, 2000)}`" for command in recipe.config.services]
    parts += [f"variable `{name}={shortened(value, 500)}`" for name, value in recipe.config.variables.items()]
    return environment, ", ".join(filter(None, parts))


def not_granted(session: Session, config: Config) -> list[str]:
    """What the run had and the replay lacks, which may be why something does not come again."""
    notes = []
    for section, key, flag in (
        ("environment", "secrets", "--secret NAME"),
        ("sandbox", "mounts", "--set sandbox.mounts=..."),
        ("sandbox", "platform", "--platform"),
    ):
        if (had := stored_section(session.briefing, section).get(key)) and not getattr(getattr(config, section), key):
            notes.append(f"The run's `{section}.{key}` was not taken over: {shortened(str(had), 200)}. See `{flag}`.")
    return notes


def _recipe(tree: Tree, run: StoredRun, config: Config, allow_setup: bool) -> EnvironmentRecipe:
    """Set-up has the network. Unasked, only what `solve` would run for this reviewer on their own checkout may run."""
    own = config.environment.model_dump(exclude_unset=True)
    session = run.sessions[-1]
    wanted = updated(session.environment, **own).distrusted()
    if run.start.version == 1 and wanted.setup is None and not looks_like_python(tree.snapshot):
        wanted = updated(wanted, setup="true")  # The release that wrote it installed only Python projects.
    checks = validated(
        Config, {"checks": stored_section(session.briefing, "checks")}, "the run's stored settings"
    ).checks
    recipe = choose_recipe(tree.snapshot, wanted, checks)
    if allow_setup:
        return recipe
    usual = config.environment
    if tree.is_reviewers:
        without_secrets = updated(config, environment=updated(usual, secrets=[]))
        usual = with_repo_config(without_secrets, tree.snapshot.root, trusted=True).environment
    if wanted.image != usual.image and wanted.image:
        flag = shlex.join(["--image", shortened(wanted.image, 300)])
        raise InputError(f"The run used a Docker image, which would be pulled and run. If you trust it, pass {flag}.")
    usual_recipe = choose_recipe(tree.snapshot, usual, checks) if tree.is_reviewers else recipe
    is_usual = tree.is_reviewers and recipe.script == usual_recipe.script
    if not tree.is_reviewers:  # Its dev container's image would be pulled and run.
        recipe = replace(recipe, dev_image=None)
    if is_usual or "setup" in own or not recipe.script:
        shared = [name for name in wanted.share if name in usual.share]
        credentials = usual_recipe.config.credentials
        return replace(recipe, config=updated(wanted, share=shared, credentials=credentials))
    refusal = (
        "The run needs a set-up that you have not run before. It would have the network:\n"
        f"{recipe.script}\nIf you trust that, and the repository's install scripts, pass --allow-setup. "
        "Or give your own with --setup."
    )
    return replace(recipe, refusal=refusal)
