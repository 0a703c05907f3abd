"""Rust projects, built by Cargo."""

import json
import re
import shlex

from ctxagent.sandbox.environments.ecosystem import WORKSPACE, Project, Request, UntestableError, Update, in_folder
from ctxagent.sandbox.environments.tree import Table, Tree, join, outermost, strings, table, tables
from ctxagent.sandbox.environments.versions import WantedVersion, from_version_files
from ctxagent.sandbox.files import File

NAME = "Rust"
VERSION_COMMAND = "rustc --version"
MANIFEST = "Cargo.toml"
SOURCES = (".rs",)
MISSING = r"no matching package named `([\w-]+)`|failed to download `([\w-]+)|requires (rustc [\d.]+)"

_TABLES = ("dependencies", "dev-dependencies", "build-dependencies")
_CRATES_IO = "registry+https://github.com/rust-lang/crates.io-index"
_READ = (MANIFEST, "Cargo.lock", ".cargo/config.toml", ".cargo/config", "rust-toolchain", "rust-toolchain.toml")
# Dependencies are built once, here. The project's own crates are then removed, since Cargo goes by the times of files
# and could take them for the build of a later tree.
_BUILD_DEPENDENCIES = """
if [ "$(cargo tree {0} --prefix none | grep -v ' (/')" ]; then
  cargo test {0} --no-run
  cargo tree {0} --prefix none | grep ' (/' | cut -d' ' -f1 | sort -u | xargs -n1 cargo clean {1} -p || cargo clean {1}
fi"""


def projects(tree: Tree, request: Request) -> list[Project]:
    return [_project(tree, folder, request) for folder in outermost(tree.project_folders(MANIFEST))]


def workspace_patterns(tree: Tree, folder: str) -> list[str]:
    workspace = table(tree.toml(join(folder, MANIFEST)), "workspace")
    return strings(workspace.get("members")) + [f"!{pattern}" for pattern in strings(workspace.get("exclude"))]


def package_name(tree: Tree, folder: str) -> str | None:
    return None  # Cargo loads every member.


def affects(path: str) -> bool:
    return path.endswith(_READ)


def update(before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    """Download the new crates for a crate of our own. Cargo then finds them offline, and builds the patch as usual."""
    changed = [path for path in changed if path in before.inputs or path in after.inputs]
    if settings := [path for path in changed if not path.endswith((MANIFEST, "Cargo.lock"))]:
        raise UntestableError(f"{settings[0]} could make Cargo fetch from elsewhere, or run code")
    known = _dependencies(base, before)
    added = [entry for entry in _dependencies(patched, after) if entry not in known]
    if not added:
        return None
    lines = [f"crate{number} = {_registry_dependency(entry)}" for number, entry in enumerate(added)]
    # One crate for each, since a lock file's version and a manifest's range need not agree.
    head = '[package]\nname = "fetch"\nversion = "0.0.0"\n[lib]\npath = "Cargo.toml"\n[dependencies]\n'
    files = {f"/tmp/crates/{number}/Cargo.toml": File(f"{head}{line}\n".encode()) for number, line in enumerate(lines)}
    fetch = 'for manifest in /tmp/crates/*/Cargo.toml; do cargo fetch --manifest-path "$manifest" || exit; done'
    return Update(changed, fetch=f"cargo_mirror\n{fetch}", files=files)


def _project(tree: Tree, folder: str, request: Request) -> Project:
    lock = join(folder, "Cargo.lock")
    place, scope, variables = "", "--workspace" if workspace_patterns(tree, folder) else "", {}
    if request.installs and not folder and tree.enclosing and tree.enclosing.ecosystem == NAME:
        scope = place = f"--manifest-path {shlex.quote(f'{WORKSPACE}/{tree.enclosing.member}/{MANIFEST}')}"
        variables["CARGO_TARGET_DIR"] = "$HOME/.cache/cargo-target"
    fetch = f"cargo fetch {place}".strip()
    if lock in tree:
        fetch = (
            f"{fetch} --locked || {{ warn 'Cargo.lock is out of date, so Cargo was allowed to change it.'; {fetch}; }}"
        )
    exports = [f'export {name}="{value}"' for name, value in variables.items()]
    manifests = [path for path in tree.under(folder) if path.endswith(f"/{MANIFEST}")]
    test = in_folder(folder, f"cargo test {scope}".strip())
    return Project(
        NAME,
        folder,
        "Cargo from Cargo.lock" if lock in tree else "Cargo",
        install="\n".join(["need cargo", "cargo_mirror", *exports, f"{fetch} || exit"])
        + _BUILD_DEPENDENCIES.format(scope, place),
        inputs=tuple(path for path in dict.fromkeys([*(join(folder, n) for n in _READ), *manifests]) if path in tree),
        tests=(test,),
        collect=(f"{test} --no-run",),
        version=_wanted_version(tree, folder) or (_wanted_version(tree.enclosing.tree, "") if tree.enclosing else None),
        variables=variables | {"CARGO_NET_OFFLINE": "true"},
    )


def _wanted_version(tree: Tree, folder: str) -> WantedVersion | None:
    for path in (join(place, name) for place in (folder, "") for name in ("rust-toolchain", "rust-toolchain.toml")):
        channel = str(table(tree.toml(path), "toolchain").get("channel") or tree.text(path).strip())
        if re.fullmatch(r"\w[\w.-]*", channel):
            return WantedVersion(channel, path)
    return from_version_files(tree, folder, ("rust",))


def _dependencies(tree: Tree, project: Project) -> list[Table]:
    """Every dependency from outside the tree, declared or locked, as the table that a manifest would have for it."""
    found = []
    for manifest in (tree.toml(path) for path in project.inputs if path.endswith(MANIFEST)):
        places = [manifest, table(manifest, "workspace"), *table(manifest, "target").values()]
        declared = [table(place, key) for place in places for key in _TABLES] + list(table(manifest, "patch").values())
        for name, value in (entry for entries in declared for entry in table(entries).items()):
            entry = {"package": name} | (table(value) or {"version": value})
            found += [] if entry.keys() & {"path", "workspace"} else [entry]
    for package in tables(tree.toml(join(project.folder, "Cargo.lock")).get("package")):
        if source := package.get("source"):
            entry = {"package": package.get("name"), "version": f"={package.get('version')}", "default-features": False}
            found.append(entry if source == _CRATES_IO else entry | {"source": source})
    return found


def _registry_dependency(entry: Table) -> str:
    name, version, features = str(entry["package"]), str(entry.get("version")), strings(entry.get("features"))
    is_plain = all(re.fullmatch(r"\w[\w+.-]*", word) for word in (name, *features))
    if entry.keys() & {"git", "registry", "registry-index", "source"} or not is_plain:
        raise UntestableError(f"{name} is not a crate of the registry that the base uses")
    if not re.fullmatch(r"[\w.*^~<>=,+ -]+", version):
        raise UntestableError(f"`{version}` is not a version of {name}")
    defaults = json.dumps(entry.get("default-features") is not False)
    settings = f"features = {json.dumps(features)}, default-features = {defaults}"
    return f'{{ package = "{name}", version = "{version}", {settings} }}'
