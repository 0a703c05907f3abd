"""What a sandbox sees of the host: its system programs and chosen toolchains, read-only, and nothing else."""

import glob
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ctxagent.common.errors import InputError

HOME = "/home/agent"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# The rest of /etc stays out: it holds credentials, and a sandbox started by root could read them.
_ETC = (
    *("alternatives", "ld.so.*", "localtime", "timezone", "os-release", "nsswitch.conf", "protocols", "services"),
    *("mime.types", "fonts", "terminfo", "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "crypto-policies", "java*", "python3*", "perl"),
    *("maven/m2.conf", "maven/logging"),
)
_IDENTITY = {
    "passwd": f"root:x:0:0::/root:/bin/bash\nagent:x:1000:1000::{HOME}:/bin/bash\n",
    "group": "root:x:0:\nagent:x:1000:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}


@dataclass(frozen=True)
class Interpreter:
    executable: str
    prefix: Path
    version: str


def system_arguments() -> list[str]:
    arguments = []
    for path in filter(os.path.exists, _SYSTEM):
        arguments += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    for path in (path for pattern in _ETC for path in glob.glob(f"/etc/{pattern}")):
        arguments += ["--ro-bind-try", path, path]
    return arguments


def identity_arguments(folder: Path, *, network: bool) -> list[str]:
    """A user and host of the sandbox's own, written into `folder`."""
    arguments = ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
    for name, text in _IDENTITY.items():
        (folder / name).write_text(text)
        arguments += ["--ro-bind", str(folder / name), f"/etc/{name}"]
    if network:
        arguments += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        arguments += ["--ro-bind-try", "/etc/hosts", "/etc/hosts"]
    return arguments


def folder_arguments(shown: list[Path], hidden: list[Path]) -> list[str]:
    """Bind the visible folders, and cover each `hidden` one that they hold, as /usr may hold a checkout."""
    arguments = [word for folder in shown for word in ("--ro-bind", str(folder), str(folder))]
    visible = [*map(Path, _SYSTEM), *shown]
    for folder in hidden:
        if folder.is_dir() and any(parent in visible for parent in folder.parents):
            arguments += ["--tmpfs", str(folder)]
            arguments += [w for f in shown if folder in f.parents for w in ("--ro-bind", str(f), str(f))]
    return arguments


def toolchains(mounts: list[str], interpreter: Interpreter | None) -> list[Path]:
    """Folders outside the system's that hold programs: the user's choice, Python, and Node or Go from a manager."""
    folders = [Path(mount).expanduser().resolve() for mount in mounts]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"`sandbox.mounts` names {missing[0]}, which is not a folder. Correct or remove it.")
    found = [interpreter.prefix] if interpreter else []
    for program, landmark in (("node", "lib/node_modules/npm"), ("go", "src/runtime")):
        if (path := shutil.which(program)) and ((prefix := Path(path).resolve().parent.parent) / landmark).is_dir():
            found.append(prefix)
    personal = {Path.home(), Path.home() / ".local", *Path.home().parents, Path("/usr"), Path("/usr/local")}
    return folders + [folder for folder in found if folder not in personal]


def find_interpreter(wanted: SpecifierSet) -> Interpreter:
    """The Python that runs ctxagent if it will do; else the newest on PATH, or from pyenv or uv."""
    version = ".".join(map(str, sys.version_info[:3]))
    if version in wanted:
        return Interpreter(os.path.realpath(sys.executable), Path(sys.base_prefix).resolve(), version)
    pyenv = os.environ.get("PYENV_ROOT", "~/.pyenv")
    folders = [*os.get_exec_path(), f"{pyenv}/versions/*/bin", "~/.local/share/uv/python/*/bin"]
    for minor in range(20, 5, -1):
        if not any(f"3.{minor}.{micro}" in wanted for micro in range(30)):
            continue
        for folder in filter(os.path.isabs, map(os.path.expanduser, folders)):
            for executable in sorted(glob.glob(f"{folder}/python3.{minor}")):
                if (interpreter := _describe(executable)) and interpreter.version in wanted:
                    return interpreter
    raise InputError(
        f"The project needs Python {wanted}, and none was found on PATH, in pyenv or in uv. "
        "Install one (`uv python install`), choose another with --python, or use Docker."
    )


def _describe(executable: str) -> Interpreter | None:
    script = "import sys; print(sys.executable, sys.base_prefix, '%d.%d.%d' % sys.version_info[:3], sep='\\n')"
    done = subprocess.run([executable, "-I", "-c", script], capture_output=True, text=True, cwd="/")
    if done.returncode:  # A pyenv shim for a version that is not selected.
        return None
    path, prefix, version = done.stdout.splitlines()
    return Interpreter(os.path.realpath(path), Path(prefix).resolve(), version)
