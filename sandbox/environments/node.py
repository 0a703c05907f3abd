"""JavaScript and TypeScript projects, installed by npm, pnpm or Yarn."""

import posixpath
import re
import shlex
from dataclasses import dataclass

from ctxagent.sandbox.environments import node_tests, node_update
from ctxagent.sandbox.environments.ecosystem import (
    WORKSPACE,
    Project,
    Request,
    UntestableError,
    Update,
    in_folder,
    warn,
)
from ctxagent.sandbox.environments.node_manager import DEPENDENCY_FIELDS, LOCK_FILES, SETTINGS, Manager, find_manager
from ctxagent.sandbox.environments.node_tests import TEST_FILE, built_folders, find_tests
from ctxagent.sandbox.environments.tree import Tree, is_inside, join, outermost, strings, table
from ctxagent.sandbox.environments.versions import WantedVersion, from_version_files
from ctxagent.sandbox.files import ROOT, absolute, parents

NAME = "Node"
VERSION_COMMAND = "echo Node $(node --version)"
MANIFEST = "package.json"
SOURCES = node_tests.SOURCES
MISSING = r"""(?:Cannot find (?:module|package)|Failed to (?:load url|resolve import)) ['"]?((?:@[\w.-]+/)?\w[\w.-]*)"""

_SYSTEM_FOLDERS = {"bin", "dev", "env", "etc", "home", "lib", "lib64", "opt", "proc", "root", "run", "sbin", "srv"}
_SYSTEM_FOLDERS |= {"boot", "lib32", "media", "mnt", "nix", "sys", "testbed", "tmp", "usr", "var"}


@dataclass(frozen=True, kw_only=True)
class NodeProject(Project):
    manager: Manager
    packages: list[str]
    """The folders of the project and of its members."""


def projects(tree: Tree, request: Request) -> list[Project]:
    folders = tree.project_folders(MANIFEST)
    # A root without members or a test script, such as one for git hooks, does not hide the projects below it.
    has_both = len(folders) > 1 and not folders[0]
    if has_both and not workspace_patterns(tree, "") and not find_tests(tree, "", "npm", []).commands:
        folders = ["", *outermost(folders[1:])]
    else:
        folders = outermost(folders)
    if folders:
        return [_project(tree, folder, request) for folder in folders]
    files = [path for path in tree.ending(".js", ".mjs", ".cjs") if "test" in path and TEST_FILE.search(path)]
    if any("node:test" in tree.text(path) or "assert" in tree.text(path) for path in files[:10] if ".test." in path):
        return [Project(NAME, "", "plain files", tests=("node --test",), may_be_incidental=True)]
    return []


def workspace_patterns(tree: Tree, folder: str) -> list[str]:
    named = tree.json(join(folder, MANIFEST)).get("workspaces")
    listed = re.search(r"(?ms)^packages:(.*?)(?=^\w|\Z)", tree.text(join(folder, "pnpm-workspace.yaml")))
    in_yaml = re.findall(r"""(?:^\s*-|[\[,])\s*["']?([^\s"'#,\]]+)""", listed[1], re.MULTILINE) if listed else []
    return in_yaml or strings(named) or strings(table(named).get("packages"))


def package_name(tree: Tree, folder: str) -> str | None:
    return str(tree.json(join(folder, MANIFEST)).get("name") or folder)


def affects(path: str) -> bool:
    return path.endswith((MANIFEST, *LOCK_FILES, *SETTINGS, ".patch"))


def update(before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    packages = after.packages if isinstance(after, NodeProject) else []
    if not isinstance(before, NodeProject):
        if after.install:
            raise UntestableError("the base has no package.json")
        return None
    changed = [path for path in changed if path in before.inputs or path in after.inputs]
    return node_update.update(before.manager, before.packages, packages, base, patched, changed)


def _project(tree: Tree, folder: str, request: Request) -> Project:
    enclosing = tree.enclosing if tree.enclosing and tree.enclosing.ecosystem == NAME and not folder else None
    manager = find_manager(enclosing.tree, "") if enclosing else find_manager(tree, folder)
    members = tree.members(folder, workspace_patterns(tree, folder), MANIFEST)
    packages = [folder, *members]
    has_dependencies = any(tree.json(join(place, MANIFEST)).get(key) for place in packages for key in DEPENDENCY_FIELDS)
    lines = []
    if enclosing:
        lines = _member_script(manager, enclosing.member, enclosing.tree)
    elif has_dependencies or members or manager.name != "npm":
        lines = [*manager.preparation(), *_install(manager)]
        # An install script may build the project, and that output would not follow the sources.
        if built := [absolute(join(place, name)) for place in packages for name in built_folders(tree, place)]:
            lines.append(shlex.join(["rm", "-rf", *built]))
    tests = find_tests(tree, folder, manager.name, members)
    read = [join(folder, name) for name in (*LOCK_FILES, *SETTINGS)] + [join(place, MANIFEST) for place in packages]
    read += [path for name in ("patches", ".yarn/patches", ".yarn/releases") for path in tree.under(join(folder, name))]
    return NodeProject(
        NAME,
        folder,
        manager.description,
        install="\n".join(["need node", *lines]) if lines else "",
        inputs=tuple(path for path in read if path in tree),
        tests=tuple(in_folder(place, command) for place, command in tests.commands),
        collect=tuple(in_folder(place, command) for place, command in tests.collect),
        version=_wanted_version(tree, folder) or (_wanted_version(enclosing.tree, "") if enclosing else None),
        variables=manager.variables,
        test_variables={"CI": "true"} if tests.would_watch else {},
        may_be_incidental=not manager.lock_file,
        links=_links(enclosing.tree, enclosing.member) if enclosing and request.installs else {},
        manager=manager,
        packages=packages,
    )


def _install(manager: Manager) -> list[str]:
    if not manager.lock_file:
        return [f"{manager.install(locked=False)} || exit"]
    warning = f"{manager.lock_file} could not be installed as it is, so {manager.name} was allowed to change versions."
    if manager.lock_file.startswith("bun"):
        return [warn(f"{manager.lock_file} was not honoured. npm chose the versions."), "npm install || exit"]
    return [f"{manager.install(locked=True)} || {{ {warn(warning)}; {manager.install(locked=False)}; }} || exit"]


def _member_script(manager: Manager, member: str, workspace: Tree) -> list[str]:
    """Install in a copy of the workspace, build the other members, and then leave only a link to this one's files."""
    place = shlex.quote(f"{WORKSPACE}/{member}")
    others = [posixpath.dirname(path) for path in workspace.ending(f"/{MANIFEST}")]
    unbuilt = [folder for folder in others if len(workspace.under(folder)) > 1 and built_folders(workspace, folder)]
    return [
        f"rm {place} && cp -a {ROOT} {place} && cd {WORKSPACE} || exit",
        *manager.preparation(),
        *_install(manager),
        *(
            f"({in_folder(folder, f'{manager.name} run build')}) || {warn(f'The member {folder} could not be built.')}"
            for folder in unbuilt
        ),
        f"[ ! -d {place}/node_modules ] || mv {place}/node_modules {ROOT}/",
        f"rm -rf {place} && ln -s {ROOT} {place}",
    ]


def _links(workspace: Tree, member: str) -> dict[str, str]:
    """Link what lies above the member into the root folder, which is where any `..` leads from /testbed."""
    links = {"node_modules": f"{WORKSPACE}/node_modules"}
    for folder in reversed([*parents(member), ""]):
        for path in workspace.under(folder):
            name = path.removeprefix(f"{folder}/").partition("/")[0]
            if name not in _SYSTEM_FOLDERS and not is_inside(path, member):
                links[name] = f"{WORKSPACE}/{join(folder, name)}"
    return links


def _wanted_version(tree: Tree, folder: str) -> WantedVersion | None:
    manifest = tree.json(path := join(folder, MANIFEST))
    declared = table(manifest, "volta").get("node") or table(manifest, "engines").get("node")
    in_files = from_version_files(tree, folder, ("nodejs", "node"), ".nvmrc", ".node-version")
    return in_files or (WantedVersion(declared.removesuffix(".x"), path) if isinstance(declared, str) else None)
