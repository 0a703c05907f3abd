"""Choosing the official image of a project's toolchain, and adding other toolchains to a container."""

import tempfile
from typing import NamedTuple

from docker import APIClient

from ctxagent.common.errors import InputError
from ctxagent.common.home import state_dir
from ctxagent.sandbox.docker.engine import explained
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe

PLAIN_IMAGE = "buildpack-deps:stable"

_PYTHON_VERSIONS = ("3.12", "3.13", "3.11", "3.14", "3.10", "3.9", "3.8", "3.7")
_NODE_VERSIONS = ("24", "22", "20", "18", "26", "16", "14")


class Toolchain(NamedTuple):
    """`folder` holds all of it in its official image. `script` finishes a copy of that, or else installs it."""

    program: str
    folder: str | None
    script: str = ""


TOOLCHAINS = {
    "Python": Toolchain("python3", "/usr/local", "ldconfig"),
    "Node": Toolchain("node", "/usr/local"),
    "Go": Toolchain("go", "/usr/local/go", "ln -sf /usr/local/go/bin/* /usr/local/bin"),
    "Rust": Toolchain("cargo", "/usr/local/rustup", "ln -sf /usr/local/rustup/toolchains/*/bin/* /usr/local/bin"),
    "CMake": Toolchain("cmake", None, "apt-get update && apt-get install -y --no-install-recommends cmake"),
}


def base_image(recipe: EnvironmentRecipe) -> str:
    """The user's image, or the official one of the project's language. Python's is the hardest to add to another."""
    if recipe.config.image:
        return recipe.config.image
    if recipe.python is not None:
        return official_image("Python", recipe)
    return official_image(recipe.projects[0].ecosystem, recipe) if recipe.projects else PLAIN_IMAGE


def official_image(ecosystem: str, recipe: EnvironmentRecipe) -> str:
    wanted = recipe.versions.get(ecosystem)
    pinned = wanted.text if wanted and wanted.is_pinned else None
    if ecosystem == "Python":
        fitting = [v for v in _PYTHON_VERSIONS if recipe.python is None or f"{v}.99" in recipe.python]
        pinned = pinned if wanted and wanted.loosened().text in fitting else None
        if not (recipe.config.python or fitting):
            raise InputError(f"No default image has Python {recipe.python}. Choose one with --python or --image.")
        return f"python:{recipe.config.python or pinned or fitting[0]}"
    if ecosystem == "Node":
        fitting = [version for version in _NODE_VERSIONS if wanted and wanted.allows(f"{version}.99.0")]
        return f"node:{pinned or next(iter(fitting), 'lts')}"
    return {"Go": f"golang:{pinned or 1}", "Rust": f"rust:{pinned or 1}"}.get(ecosystem, PLAIN_IMAGE)


def copy_folder(api: APIClient, image: str, folder: str, container: str, platform: str | None) -> None:
    """Copy a folder of an image to the same place in a container, on top of what is there."""
    with explained(f"copy {folder} from an image"), tempfile.TemporaryFile(dir=state_dir()) as spool:
        source = api.create_container(image, command=["true"], platform=platform)["Id"]
        try:
            spool.writelines(api.get_archive(source, folder)[0])
        finally:
            api.remove_container(source, force=True, v=True)
        spool.seek(0)
        api.put_archive(container, folder.rpartition("/")[0], spool)
