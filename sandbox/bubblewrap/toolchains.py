"""Finding the host's Python, Node, Go and Rust, in the versions that a project asks for."""

import contextlib
import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from ctxagent.common.errors import InputError
from ctxagent.sandbox.environments.versions import WantedVersion

_MANAGERS = {
    "PYENV_ROOT": "~/.pyenv",
    "UV_PYTHON_INSTALL_DIR": "~/.local/share/uv/python",
    "ASDF_DATA_DIR": "~/.asdf",
    "MISE_DATA_DIR": "~/.local/share/mise",
    "NVM_DIR": "~/.nvm",
    "FNM_DIR": "~/.local/share/fnm",
    "VOLTA_HOME": "~/.volta",
    "NODENV_ROOT": "~/.nodenv",
    "GOENV_ROOT": "~/.goenv",
    "RUSTUP_HOME": "~/.rustup",
}
_PYTHONS = (
    *("{PYENV_ROOT}/versions/*", "{UV_PYTHON_INSTALL_DIR}/*"),
    *("{ASDF_DATA_DIR}/installs/python/*", "{MISE_DATA_DIR}/installs/python/*"),
)
_NODES = (
    *("{NVM_DIR}/versions/node/*", "{FNM_DIR}/node-versions/*/installation", "{VOLTA_HOME}/tools/image/node/*"),
    *("{NODENV_ROOT}/versions/*", "{ASDF_DATA_DIR}/installs/nodejs/*", "{MISE_DATA_DIR}/installs/node/*"),
)
_GOS = (
    *("/usr/local/go", "~/sdk/go*", "{GOENV_ROOT}/versions/*"),
    *("{ASDF_DATA_DIR}/installs/golang/*/go", "{MISE_DATA_DIR}/installs/go/*"),
)


class _Kind(NamedTuple):
    program: str
    landmark: str
    """What only a whole toolchain's folder holds, and not that of a manager's shims."""
    places: tuple[str, ...]


_KINDS = {
    "Node": _Kind("node", "lib/node_modules/npm", _NODES),
    "Go": _Kind("go", "src/runtime", _GOS),
    "Rust": _Kind("cargo", "lib/rustlib", ("{RUSTUP_HOME}/toolchains/*",)),
}


@dataclass(frozen=True)
class Interpreter:
    executable: str
    prefix: Path
    version: str


@dataclass(frozen=True)
class Toolchains:
    interpreter: Interpreter | None
    folders: list[Path]
    """Outside the system's folders. Each has a `bin`."""
    warnings: list[str]


def find_toolchains(mounts: list[str], python: SpecifierSet | None, wanted: Mapping[str, WantedVersion]) -> Toolchains:
    """The user's `mounts`, and of each toolchain the version that the project asks for, or else their usual one."""
    folders = [Path(mount).expanduser().resolve() for mount in mounts]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"`sandbox.mounts` names {missing[0]}, which is not a folder. Correct or remove it.")
    interpreter = None if python is None else _preferred_interpreter(python, wanted.get("Python"))
    chosen = {"Python": (interpreter.prefix, interpreter.version)} if interpreter else {}
    for name, kind in _KINDS.items():
        if toolchain := _choose(kind, wanted.get(name)):
            chosen[name] = toolchain
    warnings = [
        f"{version.source} asks for {name} {version.text}, which is not installed, so {chosen[name][1]} is used. "
        "Install it with your version manager, or use Docker."
        for name, version in wanted.items()
        if name in chosen
        and not version.loosened().allows(chosen[name][1])
        and not _is_channel(chosen[name][0], version)
    ]
    personal = {Path.home(), Path.home() / ".local", *Path.home().parents, Path("/usr"), Path("/usr/local")}
    return Toolchains(
        interpreter, folders + [prefix for prefix, _ in chosen.values() if prefix not in personal], warnings
    )


def _choose(kind: _Kind, wanted: WantedVersion | None) -> tuple[Path, str] | None:
    """A toolchain's folder, and its version if one is wanted."""
    on_path = shutil.which(kind.program)
    usual = [Path(on_path).resolve().parent.parent] if on_path else []
    usual += [_default_rustup_toolchain()] if kind.program == "cargo" else []
    usual = [prefix for prefix in usual if (prefix / kind.landmark).exists() or prefix == Path("/usr")]
    if usual and not wanted:
        return usual[0], ""
    managed = [Path(found) for pattern in kind.places for found in _expand(pattern)]
    managed = sorted((p.resolve() for p in managed if (p / kind.landmark).exists()), key=_numbers_in, reverse=True)
    if not wanted:
        return (managed[0], "") if managed else None
    versions = {prefix: _version_of(prefix / "bin" / kind.program) for prefix in usual + managed}
    for version in (wanted, wanted.loosened()):
        for prefix, found in versions.items():
            if version.allows(found) or _is_channel(prefix, version):
                return prefix, found
    return next(iter(versions.items()), None)


def _is_channel(prefix: Path, wanted: WantedVersion) -> bool:
    """Whether this is rustup's folder for a name such as "stable"."""
    return wanted.text[:1].isalpha() and prefix.name.startswith(f"{wanted.text}-")


def _default_rustup_toolchain() -> Path:
    (rustup,) = _expand("{RUSTUP_HOME}") or ["/nonexistent"]
    settings = Path(rustup, "settings.toml")
    default = re.search(r'default_toolchain = "(.*)"', settings.read_text()) if settings.is_file() else None
    return Path(rustup, "toolchains", default[1] if default else "none")


def _expand(pattern: str) -> list[str]:
    homes = {name: glob.escape(os.path.expanduser(os.environ.get(name) or usual)) for name, usual in _MANAGERS.items()}
    return sorted(glob.glob(os.path.expanduser(pattern.format(**homes))))


def _numbers_in(prefix: Path | str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(prefix))]


def _version_of(program: Path) -> str:
    if (recorded := program.parent.parent / "VERSION").is_file():  # Go's.
        said = recorded.read_text()
    else:
        try:
            command = [str(program), "version" if program.name == "go" else "--version"]
            said = subprocess.run(command, capture_output=True, text=True, cwd="/").stdout
        except OSError:
            said = ""
    return (re.search(r"\d+\.\d+(\.\d+)?", said) or ["0"])[0]


def _preferred_interpreter(required: SpecifierSet, wanted: WantedVersion | None) -> Interpreter:
    for version in (wanted, wanted.loosened()) if wanted else ():
        with contextlib.suppress(InputError):
            return find_interpreter(required & SpecifierSet(f"=={version.text}.*"))
    return find_interpreter(required)


def find_interpreter(wanted: SpecifierSet) -> Interpreter:
    """The Python that runs ctxagent if it will do; else the newest on PATH, or from a version manager."""
    version = ".".join(map(str, sys.version_info[:3]))
    if version in wanted:
        return Interpreter(os.path.realpath(sys.executable), Path(sys.base_prefix).resolve(), version)
    folders = [*filter(os.path.isabs, os.get_exec_path())]
    # A shim takes long to start, and only leads to one of its manager's versions.
    folders = [folder for folder in folders if not folder.endswith("/shims")]
    folders += [f"{found}/bin" for pattern in _PYTHONS for found in _expand(pattern)]
    for minor in range(20, 5, -1):
        if not any(f"3.{minor}.{micro}" in wanted for micro in range(30)):
            continue
        for executable in filter(os.path.isfile, (f"{folder}/python3.{minor}" for folder in folders)):
            if (interpreter := _describe(executable)) and interpreter.version in wanted:
                return interpreter
    raise InputError(
        f"The project needs Python {wanted}, and none was found on PATH, or in pyenv, uv, asdf or mise. "
        "Install one (`uv python install`), choose another with --python, or use Docker."
    )


def _describe(executable: str) -> Interpreter | None:
    script = "import sys; print(sys.executable, sys.base_prefix, '%d.%d.%d' % sys.version_info[:3], sep='\\n')"
    done = subprocess.run([executable, "-I", "-c", script], capture_output=True, text=True, cwd="/")
    if done.returncode:
        return None
    path, prefix, version = done.stdout.splitlines()
    return Interpreter(os.path.realpath(path), Path(prefix).resolve(), version)
