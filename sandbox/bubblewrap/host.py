"""What a sandbox sees of the host: its system programs and chosen toolchains, read-only, and nothing else."""

import glob
import os
from pathlib import Path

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
