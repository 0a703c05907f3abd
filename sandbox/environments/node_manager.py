"""Which of npm, pnpm and Yarn a project uses, in which version, and how that one is asked to install."""

import re
from dataclasses import dataclass

from ctxagent.sandbox.environments.tree import Tree, join

LOCK_FILES = {
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "npm-shrinkwrap.json": "npm",
    "package-lock.json": "npm",
    "bun.lock": "npm",
    "bun.lockb": "npm",
}
SETTINGS = (".npmrc", ".yarnrc", ".yarnrc.yml", "pnpm-workspace.yaml", ".pnpmfile.cjs")
DEPENDENCY_FIELDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")

_PNPM_FOR_LOCK = {"5": "7", "6": "8"}
_YARN_FOR_LOCK = {"4": "2", "5": "3", "6": "3"}


@dataclass(frozen=True)
class Manager:
    name: str
    version: str
    """A whole version or its first number. npm is the one that came with Node."""
    lock_file: str | None

    @property
    def is_berry(self) -> bool:
        """Whether this is Yarn 2 or later, which has little in common with Yarn 1."""
        return self.name == "yarn" and self.version.partition(".")[0] != "1"

    @property
    def description(self) -> str:
        return f"{self.name} {self.version}".strip() + (f" from {self.lock_file}" if self.lock_file else "")

    @property
    def variables(self) -> dict[str, str]:
        """What keeps the manager from asking the network, or installing, before it runs a script."""
        if self.name == "pnpm":
            names = ("manage_package_manager_versions", "package_manager_strict", "verify_deps_before_run")
            return {f"pnpm_config_{name}": "false" for name in names} | {"NPM_CONFIG_OFFLINE": "true"}
        return {"YARN_ENABLE_TELEMETRY": "0"} if self.is_berry else {"NPM_CONFIG_OFFLINE": "true"}

    def preparation(self) -> list[str]:
        """Script lines that install the manager, and point it at the user's registry."""
        package = "@yarnpkg/cli-dist" if self.is_berry else self.name
        versions = " ".join(dict.fromkeys([self.version, self.version.partition(".")[0]]))
        lines = [] if self.name == "npm" else [f"node_tool {package} {versions} || exit"]
        return [*lines, *self.registry(), "export HUSKY=0"]

    def registry(self) -> list[str]:
        return [f"yarn_registry {'berry' if self.is_berry else 'classic'}"] if self.name == "yarn" else []

    def install(self, *, locked: bool) -> str:
        if self.name == "pnpm":
            return f"CI=true pnpm install --store-dir=/tmp/pnpm --{'' if locked else 'no-'}frozen-lockfile"
        if self.is_berry:
            return f"yarn install --{'' if locked else 'no-'}immutable"
        if self.name == "yarn":
            return f"yarn install --non-interactive --ignore-engines{' --frozen-lockfile' if locked else ''}"
        unlocked = "install" if self.lock_file else "install --no-package-lock"
        return f"npm {'ci' if locked else unlocked} --no-audit --no-fund"


def find_manager(tree: Tree, folder: str) -> Manager:
    """`packageManager` decides. Without it, the lock file does."""
    named = str(tree.json(join(folder, "package.json")).get("packageManager"))
    declared = re.match(r"(npm|pnpm|yarn)@(\d+(\.\d+){0,2}(-[\w.]+)?)", named)
    locks = [file for file, name in LOCK_FILES.items() if not declared or name == declared[1]]
    lock_file = tree.first(folder, *locks)
    name = declared[1] if declared else LOCK_FILES.get(lock_file or "", "npm")
    if not declared and not lock_file and join(folder, "pnpm-workspace.yaml") in tree:
        name = "pnpm"
    if name == "npm" or declared:
        return Manager(name, declared[2] if declared and name != "npm" else "", lock_file)
    head = tree.text(join(folder, lock_file))[:1000] if lock_file else ""
    lock_format = (re.findall(r"lockfileVersion: '?(\d+)|__metadata:\s+version: (\d+)", head) or [("", "")])[0]
    if name == "pnpm":
        return Manager(name, _PNPM_FOR_LOCK.get(lock_format[0], "10"), lock_file)
    return Manager(name, _YARN_FOR_LOCK.get(lock_format[1], "4") if lock_format[1] else "1", lock_file)
