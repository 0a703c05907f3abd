"""Building the image that holds a snapshot and its environment. Nothing is bind-mounted, so any engine will do."""

import asyncio
import json
import os
import re
import shlex
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import ImageNotFound, NotFound

from ctxagent.common.errors import ImageMissingError, InputError, PullLimitError
from ctxagent.common.home import state_dir
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.docker.container import Container
from ctxagent.sandbox.docker.engine import ENGINE_ERRORS, IMAGE_REPOSITORY, explained
from ctxagent.sandbox.docker.toolchains import TOOLCHAINS, base_image, copy_folder, official_image
from ctxagent.sandbox.environments.ecosystem import ENV, SetupStep
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe
from ctxagent.sandbox.environments.setup import (
    SETUP_VARIABLES,
    TOUCH_CHANGED_SOURCES,
    extended_key,
    first_step,
    grants_for,
    may_outlive_its_sources,
    run_setup,
)
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import SandboxConfig

STORE = "/.ctxagent"
BASE_LABEL = "ctxagent.base"
KEY_LABEL = "ctxagent.key"
WARNINGS_LABEL = "ctxagent.warnings"

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
# Takes an earlier tree's files away and puts the uploaded ones in their place. What set-up added stays.
_PLACE_TREE = f"""
    mkdir -p {ROOT} && cd {ROOT} && rm -rf .git || exit
    [ ! -e {STORE}/files ] || xargs -0r rm -rf -- < {STORE}/files
    cp -a --no-preserve=ownership --remove-destination {STORE}/tree/. . """


async def build_image(
    api: APIClient, config: SandboxConfig, snapshot: Snapshot, recipe: EnvironmentRecipe, progress: Progress
) -> dict[str, Any]:
    """Set-up is cached by its inputs. A tree that differs in other files costs one upload on top of that image."""
    base, warnings = await asyncio.to_thread(_pull_base, api, recipe, config.platform, progress)
    _check_volumes(base)
    ecosystems = {project.ecosystem for project in recipe.projects if recipe.request.installs}
    toolchains = [f"{name} {official_image(name, recipe)}" for name in sorted(ecosystems)]
    key = recipe.cache_key(base["Id"], *filter(None, [config.platform]), *toolchains)  # Platforms may share an id.
    tag = _tag(key, snapshot)
    if ready := await asyncio.to_thread(find_image, api, f"{IMAGE_REPOSITORY}:{tag}"):
        return ready
    builder = _Builder(api, config, snapshot, recipe, progress)
    if environment := await asyncio.to_thread(find_image, api, f"{IMAGE_REPOSITORY}:{key}"):
        return await builder.commit(environment["Id"], None, key, [tag], warnings_of(environment))
    if recipe.refusal:
        raise InputError(recipe.refusal)
    step = first_step(recipe, "python3 -I")
    has_work = bool(step.script or (recipe.request.installs and recipe.projects))
    tags = [tag, key] if has_work else [tag]
    return await builder.commit(base["Id"], step if has_work else None, key, tags, warnings, is_base=True)


async def extend_image(
    api: APIClient,
    config: SandboxConfig,
    environment: Environment,
    image: str,
    steps: Sequence[SetupStep],
    progress: Progress,
) -> dict[str, Any]:
    """Run more steps on top of an environment's image. Each has its own container, with the network or without."""
    snapshot = environment.snapshot
    builder, extended = _Builder(api, config, snapshot, environment.recipe, progress), dict[str, Any](Id=image)
    for done, step in enumerate(steps):
        key = extended_key(environment.key, steps[: done + 1], snapshot)
        tag, warnings = _tag(key, snapshot), warnings_of(extended) if done else []
        ready = await asyncio.to_thread(find_image, api, f"{IMAGE_REPOSITORY}:{tag}")
        extended = ready or await builder.commit(extended["Id"], step, key, [tag], warnings)
    return extended


@dataclass(frozen=True)
class _Builder:
    api: APIClient
    config: SandboxConfig
    snapshot: Snapshot
    recipe: EnvironmentRecipe
    progress: Progress

    async def commit(
        self,
        image: str,
        step: SetupStep | None,
        key: str,
        tags: list[str],
        warnings: list[str],
        *,
        is_base: bool = False,
    ) -> dict[str, Any]:
        """Put the tree on top of an image, run a step if there is one, and save the result under `tags`."""
        git_folder = (await self.snapshot.git.built()).folder
        self.progress("Uploading the repository")
        is_offline = step is not None and not step.has_network
        container = await Container.start(self.api, image, self.config, SETUP_VARIABLES, setup=True, offline=is_offline)
        shell = container.shell
        try:
            await asyncio.to_thread(_upload, self.api, container.id, self.snapshot, git_folder)
            # An image may come with the project in place. Its ignored files stay, since they are its build output.
            clean = "&& { git -c safe.directory='*' clean -ffdq 2>/dev/null || :; }" if is_base else ""
            await shell.housekeep(_PLACE_TREE + clean)
            if step:
                self.progress("Setting up the environment")
                step = await self._with_toolchains(container, step) if is_base else step
                grants, timeout = grants_for(step, self.recipe.config), self.config.setup_timeout
                said = await run_setup(shell, step, grants, kept=["/"], timeout=timeout, progress=self.progress)
                warnings = warnings + said
                # Commands run as root without capabilities, which cannot write to another user's files.
                await shell.housekeep(f"{_PLACE_TREE} && mkdir -p {ENV} && chown -hR 65534 {ENV}")
            if may_outlive_its_sources(self.recipe):
                await shell.housekeep(TOUCH_CHANGED_SOURCES)
            await shell.housekeep(
                f"mv {STORE}/paths {STORE}/files && rm -rf {STORE}/tree && find /tmp -mindepth 1 -delete; "
                f"find {ROOT} ! -user 0 -exec chown -h 0:0 {{}} +"
            )
            self.progress("Saving the environment")
            labels = {WARNINGS_LABEL: json.dumps(warnings), KEY_LABEL: key}
            labels |= {BASE_LABEL: image} if is_base else {}  # Every image on top of this one inherits it.
            return await asyncio.to_thread(_commit, self.api, container.id, tags, labels)
        finally:
            await container.close()

    async def _with_toolchains(self, container: Container, step: SetupStep) -> SetupStep:
        """Copy in each detected toolchain that the image lacks, and have the step finish that first."""
        recipe, platform = self.recipe, self.config.platform
        lines = [shlex.join(["ln", "-sT", target, f"/{name}"]) for name, target in recipe.links.items()]
        for name in dict.fromkeys(project.ecosystem for project in recipe.projects if recipe.request.installs):
            program, folder, script = TOOLCHAINS[name]
            if await container.shell.stream(f"command -v {program}", lambda _: None, timeout=120) == 0:
                continue
            if folder:
                source = await asyncio.to_thread(
                    pull_if_missing, self.api, official_image(name, recipe), platform, self.progress
                )
                await asyncio.to_thread(copy_folder, self.api, source["Id"], folder, container.id, platform)
            lines.append(script)
        return replace(step, script="\n".join([*lines, step.script]))


def _pull_base(
    api: APIClient, recipe: EnvironmentRecipe, platform: str | None, progress: Progress
) -> tuple[dict[str, Any], list[str]]:
    """The image to start from, and a warning if that should have been the dev container's."""
    warnings = []
    if recipe.dev_image:
        try:
            return pull_if_missing(api, recipe.dev_image, platform, progress), []
        except (ImageMissingError, PullLimitError):
            warnings.append(f"The dev container's image {recipe.dev_image} could not be pulled, so it is not used.")
    return pull_if_missing(api, base_image(recipe), platform, progress), warnings


def _tag(key: str, snapshot: Snapshot) -> str:
    return f"{key}-{snapshot.digest[:16]}-{snapshot.git.key}"


def key_of(image: dict[str, Any]) -> str:
    """What is installed in an image that was built here, whichever tree lies on top."""
    return str((image["Config"].get("Labels") or {}).get(KEY_LABEL, image["Id"]))


def warnings_of(image: dict[str, Any]) -> list[str]:
    return list(json.loads((image["Config"].get("Labels") or {}).get(WARNINGS_LABEL, "[]")))


def _check_volumes(image: dict[str, Any]) -> None:
    """A commit leaves out what lies in a volume, so the tree or the environment would vanish without a word."""
    for volume in (image.get("Config") or {}).get("Volumes") or {}:
        if f"{volume}/".startswith((f"{ROOT}/", f"{ENV}/")):
            raise InputError(f"The image makes {volume} a volume, which cannot be cached. Use one without that VOLUME.")


def find_image(api: APIClient, name: str) -> dict[str, Any] | None:
    with explained(f"look up the image {name}"):
        try:
            return dict(api.inspect_image(name))
        except (ImageNotFound, NotFound):
            return None


def pull_if_missing(api: APIClient, name: str, platform: str | None, progress: Progress) -> dict[str, Any]:
    image = find_image(api, name)
    wanted = [_ARCHITECTURES.get(part, part) for part in (platform or "").split("/")]
    if image and (not platform or image["Architecture"] in wanted):
        return image
    progress(f"Pulling {name}")
    problem = None
    try:
        # A pull that fails midway is still answered with 200. `error` and `progress` are deprecated spellings.
        for event in api.pull(name, stream=True, decode=True, platform=platform):
            problem = (event.get("errorDetail") or {}).get("message") or event.get("error") or problem
            done = event.get("progressDetail") or {}
            share = f" {done.get('current', 0) / done['total']:.0%}" if done.get("total") else ""
            progress(f"Pulling {name}: {event.get('status', '')}{share}")
    except ENGINE_ERRORS as error:
        problem = str(getattr(error, "explanation", None) or error)
    # The containerd store keeps several platforms under one name, and describes the host's whichever was pulled.
    if problem is None and (image := find_image(api, name)):
        return image
    problem = problem or "the engine reported no image"
    if re.search(r"too ?many ?requests|rate limit", problem, re.IGNORECASE):
        raise PullLimitError(
            f"The registry's limit on pulls is reached ({problem}). Try again later. `docker login` raises the limit."
        )
    raise ImageMissingError(
        f"Could not pull the image {name}{f' for {platform}' if platform else ''}: {problem}. "
        "Check its name and `docker login`, or name an image that the engine has with --image."
    )


def _upload(api: APIClient, container: str, snapshot: Snapshot, git_folder: Path) -> None:
    with tempfile.TemporaryFile(dir=state_dir()) as spool, tempfile.TemporaryFile(dir=state_dir()) as paths:
        paths.write(b"".join(os.fsencode(path) + b"\0" for path in snapshot.paths))
        paths.seek(0)
        with tarfile.open(fileobj=spool, mode="w") as archive:
            archive.add(snapshot.root, f"{STORE}/tree", filter=_owned_by_root)
            archive.add(git_folder, f"{STORE}/tree/.git", filter=_owned_by_root)
            archive.addfile(_owned_by_root(archive.gettarinfo(arcname=f"{STORE}/paths", fileobj=paths)), paths)
        spool.seek(0)
        with explained("upload the repository"):
            api.put_archive(container, "/", spool)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _commit(api: APIClient, container: str, tags: list[str], labels: dict[str, str]) -> dict[str, Any]:
    with explained("save the environment"):
        image = api.commit(container, IMAGE_REPOSITORY, tags[0], pause=False, conf={"Labels": labels})["Id"]
        for tag in tags[1:]:
            api.tag(image, IMAGE_REPOSITORY, tag)
        return dict(api.inspect_image(image))
