"""What a patch does to a Node project's dependencies.

The manager gets the base's settings and scripts, and of the patch only the ranges of registry packages and a lock file
without new addresses. It runs no script and no git, and `inside/fence.js` keeps it to the base's registries.
"""

import json
import re
import shlex
from dataclasses import replace

from ctxagent.common.digests import digest
from ctxagent.sandbox.environments.ecosystem import ENV, UntestableError, Update, program_for_inside
from ctxagent.sandbox.environments.node_manager import DEPENDENCY_FIELDS, LOCK_FILES, Manager
from ctxagent.sandbox.environments.tree import Table, Tree, join, table
from ctxagent.sandbox.files import File, absolute

_PUBLIC = ("https://registry.npmjs.org", "https://registry.yarnpkg.com")
_NAME = r"(@\w[\w.-]*/)?\w[\w.-]*"
# A word that ends like an archive's name would be taken for a file.
_RANGE = re.compile(rf"(?!\.|.*\.(tgz|tar|gz)$)(npm:{_NAME}@|workspace:|catalog:|\$)?[\w.*^~<>=|+ -]*", re.IGNORECASE)
_OTHER_SOURCE = re.compile(r"\\|\b(file|portal|exec|github|gitlab|bitbucket|directory|repo)\s*:|\bgit[+@:]|\bssh:")
_ADDRESS = re.compile(r"\w+://[^\s\"',}]+")
_NO_SCRIPTS = {
    "npm": "--ignore-scripts",
    "pnpm": "--ignore-scripts --ignore-pnpmfile",
    "yarn": "--ignore-scripts",
    "berry": "--mode=skip-build",
}


def update(
    manager: Manager, before: list[str], after: list[str], base: Tree, patched: Tree, changed: list[str]
) -> Update | None:
    """`before` and `after` are the folders of the project and its members."""
    folder = before[0]
    own_locks = [name for name, tool in LOCK_FILES.items() if tool == manager.name and not name.startswith("bun")]
    manager = replace(manager, lock_file=manager.lock_file or patched.first(folder, *own_locks))
    lock = join(folder, manager.lock_file or "")
    files, names, manifests = dict[str, File](), set[str](), []
    for path in changed:
        if path.endswith("package.json"):
            old, new = base.json(path), patched.json(path)
            if (safe := _with_dependencies(old, new, names)) == old and (path in base) == (path in patched):
                continue
            if before != after:
                raise UntestableError("the patch changes which members the workspace has")
            files[path] = File(json.dumps(safe, indent=2).encode())
        elif path == lock and path in patched:
            _check_lock(path, base, patched, before)
            files[path] = File(patched.text(path).encode())
        elif path.endswith(tuple(LOCK_FILES)):
            raise UntestableError(f"the patch {'changes the package manager' if path in patched else 'removes it'}")
        else:
            raise UntestableError(f"{path} could make {manager.name} fetch from elsewhere, or run code")
        manifests.append(path)
    if not files:
        return None
    if base.enclosing:
        raise UntestableError("the repository is only one member of its workspace")
    # A member's name must never be asked of the registry, and under a new name it would be.
    if any(base.json(path).get("name") != patched.json(path).get("name") for path in files if len(before) > 1):
        raise UntestableError("the patch renames a member of the workspace")
    settings = "\n".join(base.text(join(folder, name)) for name in (".npmrc", ".yarnrc", ".yarnrc.yml"))
    registries = re.findall(r"""(?i)registry(?:Server)?["':= ]+(https?://[^\s"'$]+)""", settings)
    install = f"{manager.install(locked=False)} {_NO_SCRIPTS['berry' if manager.is_berry else manager.name]}"
    fetch = [
        *(
            f"cp --remove-destination /tmp/files/{n} {shlex.quote(absolute(path))} || exit"
            for n, path in enumerate(files)
        ),
        *manager.registry(),
        'rm -f -- "$PIP_CLIENT_CERT"',
        "export GIT_ALLOW_PROTOCOL=none NPM_CONFIG_SCRIPT_SHELL=/bin/false YARN_ENABLE_SCRIPTS=false",
        "users=$(cd /tmp && npm config get registry; grep -soP 'registry\\s*=\\s*\\K\\S+' \"$NPM_CONFIG_USERCONFIG\")",
        f"node /tmp/fence.js $users $registry {shlex.join(registries)} -- env {install}",
    ]
    sent = {f"/tmp/files/{number}": file for number, file in enumerate(files.values())}
    rebuild = f"{'yarn' if manager.is_berry else 'pnpm' if manager.name == 'pnpm' else 'npm'} rebuild"
    rebuild += f" {shlex.join(sorted(names))} || warn 'an install script failed offline'"
    if manager.is_berry:  # It links anew before it builds, and would go back to the base's versions.
        kept = f"{ENV}/.manifests-{digest(folder, 8)}.tar"
        paths = map(absolute, sorted({join(folder, "yarn.lock"), *files}))
        fetch[-1] += f" && tar -cPf {kept} -- {shlex.join(paths)}"
        rebuild = f"tar -xPf {kept} && {rebuild}"
    return Update(
        manifests,
        fetch="\n".join(fetch),
        install=rebuild if names else "",
        files=sent | {"/tmp/fence.js": program_for_inside("fence.js")},
    )


def _with_dependencies(old: Table, new: Table, names: set[str]) -> Table:
    """The base's manifest with the patch's dependencies. Adds those that are new or changed to `names`."""
    safe = dict(old)
    for key in (*DEPENDENCY_FIELDS, "overrides", "resolutions"):
        if table(old, key) != table(new, key):
            _check_ranges(table(old, key), table(new, key))
            safe[key] = table(new, key)
            names.update(n for n, value in table(new, key).items() if value != table(old, key).get(n))
    if table(old, "pnpm", "overrides") != (overrides := table(new, "pnpm", "overrides")):
        _check_ranges(table(old, "pnpm", "overrides"), overrides)
        safe["pnpm"] = table(old, "pnpm") | {"overrides": overrides}
    names.difference_update([name for name in names if not re.fullmatch(_NAME, name)])
    return safe


def _check_ranges(old: Table, new: Table) -> None:
    for name, value in new.items():
        if isinstance(value, dict):
            _check_ranges(table(old, name), value)
        elif value != old.get(name):
            is_plain_name = re.fullmatch(r"(?!.*\.\.)[@\w*.][\w@/.*^~<>= -]*", name)
            if not (is_plain_name and isinstance(value, str) and _RANGE.fullmatch(value)):
                raise UntestableError(f"`{name}: {value}` is not a package of the registry that the base uses")


def _check_lock(path: str, base: Tree, patched: Tree, packages: list[str]) -> None:
    """Refuse a lock file that has a new source, other than an archive on a registry that the base's lock file uses."""
    known, new = (set(_sources(tree, path)) for tree in (base, patched))
    hosts = {*_PUBLIC, *re.findall(r"https?://[^/\s]+", "\n".join(known))}
    members = {folder.removeprefix(f"{packages[0]}/") for folder in packages}
    for line in new - known - members:
        addresses = _ADDRESS.findall(line)
        is_archive = all(url.startswith(tuple(f"{host}/" for host in hosts)) and "/-/" in url for url in addresses)
        is_path = path.endswith(".json") and not addresses
        if _OTHER_SOURCE.search(line) or not is_archive or is_path:
            raise UntestableError(f"{path} has a new source, `{line.strip()}`")


def _sources(tree: Tree, path: str) -> list[str]:
    if not path.endswith(".json"):
        return [line for line in tree.text(path).splitlines() if not line.lstrip().startswith(("deprecated:", "#"))]
    found, pending = [], [tree.json(path)]
    for entry in pending:
        pending += [value for value in entry.values() if isinstance(value, dict)]
        is_package = isinstance(entry.get("version"), str) or entry.get("link") is True
        found += [entry["resolved"]] if is_package and isinstance(entry.get("resolved"), str) else []
        found += [entry["version"]] if is_package and not _RANGE.fullmatch(str(entry.get("version", ""))) else []
    return found
