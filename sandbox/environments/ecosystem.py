"""What an ecosystem must provide. Each one is a module beside this file, and `recipe.py` lists them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Protocol

from ctxagent.sandbox.environments.tree import Tree
from ctxagent.sandbox.environments.versions import WantedVersion
from ctxagent.sandbox.files import File, Files

ENV = "/env"
WORKSPACE = f"{ENV}/workspace"
"""Where the enclosing workspace lies, if the repository is only one of its members."""


@dataclass(frozen=True)
class Request:
    tools: frozenset[str] = frozenset()
    """The words of the user's checks, which may name programs to install."""
    installs: bool = True
    """False if the user gives the set-up or the image, so that only the test commands are wanted."""


@dataclass(frozen=True)
class Project:
    """A folder that one tool installs. A workspace with all its members is one project."""

    ecosystem: str
    folder: str
    installer: str
    """The tool and the file that it goes by, for the user, as in "uv from uv.lock"."""
    install: str = ""
    """A bash script that starts in `folder`, and may use the functions of `setup.sh`."""
    inputs: tuple[str, ...] = ()
    """The files that the script's result depends on."""
    tests: tuple[str, ...] = ()
    """Commands that start at /testbed and run the tests offline."""
    collect: tuple[str, ...] = ()
    """Commands that load the tests without running them, and fail if that cannot be done."""
    version: WantedVersion | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """For every command in the sandbox, once `install` has run."""
    test_variables: Mapping[str, str] = field(default_factory=dict)
    """For every command in the sandbox, whoever installed the project."""
    may_be_incidental: bool = False
    """Whether to leave it out beside a project ten times its size, like the package.json for a Python site's styles."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Symbolic links in the sandbox's root folder, by name."""

    @property
    def title(self) -> str:
        return f"{self.ecosystem}{f' in {self.folder}/' if self.folder else ''} ({self.installer})"


@dataclass(frozen=True)
class Update:
    """How to bring an installed project to the dependencies that a patch describes. Both scripts start in its folder.

    A stranger may have written the patch. So `fetch`, which has the network, sees the base's tree and `files`, which
    must hold only validated names and versions, and it runs nothing that it downloads. `install` has no network.
    """

    manifests: list[str]
    fetch: str
    install: str = ""
    files: Mapping[str, File] = field(default_factory=dict)
    """By absolute path under /tmp."""
    builds_patch: bool = False
    """Whether `install` needs the patch in the tree."""
    is_only_metadata: bool = False
    """Whether nothing but the project's own version or entry points changed."""


@dataclass(frozen=True)
class SetupStep:
    """A script that runs in a set-up sandbox of its own. Of the `files` written for it, none stays in /testbed."""

    script: str
    files: Files
    has_network: bool

    @property
    def key(self) -> object:
        files = [(path, file and (file.mode, file.sha256)) for path, file in sorted(self.files.items())]
        return self.script, files, self.has_network


class UntestableError(Exception):
    """A patch's change of dependencies cannot safely be put into effect. The message says why, as a clause."""


class Ecosystem(Protocol):
    NAME: str
    VERSION_COMMAND: str
    MANIFEST: str
    """The file that each member of a workspace has."""
    SOURCES: tuple[str, ...]
    """The suffixes of its source files."""
    MISSING: str
    """A regular expression for a collection's output. A match means that the environment lacks what its group names."""

    def projects(self, tree: Tree, request: Request) -> list[Project]:
        """Find the projects. It runs on the user's machine, so it may read their files but must not run them."""

    def workspace_patterns(self, tree: Tree, folder: str) -> list[str]:
        """The patterns of the members, if `folder` is a workspace's root."""

    def package_name(self, tree: Tree, folder: str) -> str | None:
        """The name by which other members depend on this one. None if set-up needs the member in any case."""

    def affects(self, path: str) -> bool:
        """Whether a change of this file may call for an update. It must be quick, and may err towards yes."""

    def update(self, before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
        """Work out what the `changed` paths do to the dependencies. Raises UntestableError."""


def in_folder(folder: str, command: str) -> str:
    """A command that starts at /testbed, from one that starts in `folder`."""
    return f"cd {shlex.quote('./' + folder if folder.startswith('-') else folder)} && {command}" if folder else command


def warn(text: str) -> str:
    """A line of a set-up script that leaves a warning for the user."""
    return f"warn {shlex.quote(text)}"


def program_for_inside(name: str) -> File:
    return File(resources.files(__package__).joinpath("inside", name).read_bytes())
