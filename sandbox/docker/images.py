"""Building the image that holds a snapshot and its environment. Nothing is bind-mounted, so any engine will do."""

import asyncio
import json
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import ImageNotFound, NotFound

from ctxagent.common.errors import ImageMissingError, InputError
from ctxagent.common.home import state_dir
from ctxagent.sandbox.contract import Progress
from ctxagent.sandbox.docker.container import Container
from ctxagent.sandbox.docker.engine import ENGINE_ERRORS, IMAGE_REPOSITORY, explained
from ctxagent.sandbox.environments.grants import collect_grants
from ctxagent.sandbox.environments.recipe import ENV, EnvironmentRecipe
from ctxagent.sandbox.environments.setup import SETUP_VARIABLES, run_setup
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import SandboxConfig

STORE = "/.ctxagent"
WARNINGS_LABEL = "ctxagent.warnings"

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_PYTHON_VERSIONS = ("3.12", "3.13", "3.11", "3.14", "3.10", "3.9", "3.8", "3.7")
# Takes an earlier tree's files away and puts the uploaded ones in their place. What set-up added stays.
_PLACE_TREE = f"""
    mkdir -p {ROOT} && cd {ROOT} && rm -rf .git || exit
    [ ! -e {STORE}/files ] || xargs -0r rm -rf -- < {STORE}/files
    cp -a --no-preserve=ownership --remove-destination {STORE}/tree/. . """


async def build_image(
    api: APIClient, config: SandboxConfig, snapshot: Snapshot, recipe: EnvironmentRecipe, progress: Progress
) -> dict[str, Any]:
    """Set-up is cached by its inputs. A tree that differs in other files costs one upload on top of that image."""
    base = await asyncio.to_thread(pull_if_missing, api, _base_image(snapshot, recipe), config.platform, progress)
    _check_volumes(base)
    key = recipe.cache_key(base["Id"], *filter(None, [config.platform]))  # Platforms may share an id.
    tag = f"{key}-{snapshot.digest[:16]}-{snapshot.git.key}"
    if ready := await asyncio.to_thread(_find, api, f"{IMAGE_REPOSITORY}:{tag}"):
        return ready
    environment = await asyncio.to_thread(_find, api, f"{IMAGE_REPOSITORY}:{key}")
    if recipe.refusal and not environment:
        raise InputError(recipe.refusal)
    script = "" if environment else recipe.setup_script("python3 -I")
    warnings = warnings_of(environment) if environment else []
    git_folder = (await snapshot.git.built()).folder
    progress("Uploading the repository")
    container = await Container.start(api, (environment or base)["Id"], config, SETUP_VARIABLES, setup=True)
    try:
        await asyncio.to_thread(_upload, api, container.id, snapshot, git_folder)
        # An image may come with the project in place. Its ignored files stay, since they are its build output.
        clean = "" if environment else "&& { git -c safe.directory='*' clean -ffdq 2>/dev/null || :; }"
        await container.shell.housekeep(_PLACE_TREE + clean)
        if script:
            progress("Setting up the environment")
            grants = collect_grants(recipe.config)
            warnings = await run_setup(
                container.shell, script, grants, kept=["/"], timeout=config.setup_timeout, progress=progress
            )
            # Commands run as root without capabilities, which cannot write to another user's files.
            await container.shell.housekeep(f"{_PLACE_TREE} && mkdir -p {ENV} && chown -hR 65534 {ENV}")
        await container.shell.housekeep(
            f"mv {STORE}/paths {STORE}/files && rm -rf {STORE}/tree && find /tmp -mindepth 1 -delete; "
            f"find {ROOT} ! -user 0 -exec chown -h 0:0 {{}} +"
        )
        progress("Saving the environment")
        return await asyncio.to_thread(_commit, api, container.id, [tag, key] if script else [tag], warnings)
    finally:
        await container.close()


def warnings_of(image: dict[str, Any]) -> list[str]:
    return list(json.loads((image["Config"].get("Labels") or {}).get(WARNINGS_LABEL, "[]")))


def _check_volumes(image: dict[str, Any]) -> None:
    """A commit leaves out what lies in a volume, so the tree or the environment would vanish without a word."""
    for volume in (image.get("Config") or {}).get("Volumes") or {}:
        if f"{volume}/".startswith((f"{ROOT}/", f"{ENV}/")):
            raise InputError(f"The image makes {volume} a volume, which cannot be cached. Use one without that VOLUME.")


def _base_image(snapshot: Snapshot, recipe: EnvironmentRecipe) -> str:
    if recipe.config.image:
        return recipe.config.image
    if recipe.python is None:
        return "node:lts" if "package.json" in snapshot else "buildpack-deps:stable"
    fitting = [version for version in _PYTHON_VERSIONS if f"{version}.99" in recipe.python]
    if not (recipe.config.python or fitting):
        raise InputError(f"No default image has Python {recipe.python}. Choose one with --python or --image.")
    return f"python:{recipe.config.python or fitting[0]}"


def _find(api: APIClient, name: str) -> dict[str, Any] | None:
    with explained(f"look up the image {name}"):
        try:
            return dict(api.inspect_image(name))
        except (ImageNotFound, NotFound):
            return None


def pull_if_missing(api: APIClient, name: str, platform: str | None, progress: Progress) -> dict[str, Any]:
    image = _find(api, name)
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
    if problem is None and (image := _find(api, name)):
        return image
    problem = problem or "the engine reported no image"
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


def _commit(api: APIClient, container: str, tags: list[str], warnings: list[str]) -> dict[str, Any]:
    with explained("save the environment"):
        settings = {"Labels": {WARNINGS_LABEL: json.dumps(warnings)}}
        image = api.commit(container, IMAGE_REPOSITORY, tags[0], pause=False, conf=settings)["Id"]
        for tag in tags[1:]:
            api.tag(image, IMAGE_REPOSITORY, tag)
        return dict(api.inspect_image(image))
