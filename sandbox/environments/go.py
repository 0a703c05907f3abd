"""Go modules."""

import re
import shlex

from ctxagent.sandbox.environments.ecosystem import WORKSPACE, Project, Request, UntestableError, Update, in_folder
from ctxagent.sandbox.environments.tree import Tree, join
from ctxagent.sandbox.environments.versions import WantedVersion, from_version_files
from ctxagent.sandbox.files import ROOT, File

NAME = "Go"
VERSION_COMMAND = "go version"
MANIFEST = "go.mod"
SOURCES = (".go",)
MISSING = r"(\S+): module lookup disabled|requires (go >= [\d.]+)"

_READ = (MANIFEST, "go.sum", "go.work", "go.work.sum", "vendor/modules.txt")
# conda's Go names a C compiler that lies outside its own folder.
_WORKING_COMPILER = 'command -v "$(go env CC)" >/dev/null || ! command -v cc >/dev/null || go env -w CC=cc'
# Compiled once, here, or every fork would compile the standard library. The project's own packages stay out.
_BUILD_DEPENDENCIES = (
    "go list -e -deps -test -f '{{if or .Standard (and .Module .Module.Version)}}{{.ImportPath}}{{end}}' ./... "
    "| grep -v ' ' | xargs -r go build || :"
)


def projects(tree: Tree, request: Request) -> list[Project]:
    """Each module is a project, since `./...` stops at a nested one."""
    return [_project(tree, folder, request) for folder in tree.project_folders(MANIFEST)]


def workspace_patterns(tree: Tree, folder: str) -> list[str]:
    return [words[0] for words in _directives(tree.text(join(folder, "go.work")), "use")]


def package_name(tree: Tree, folder: str) -> str | None:
    return None  # Go loads every member.


def affects(path: str) -> bool:
    return path.endswith(MANIFEST)


def update(before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    """Download the new modules for a module of our own, from the proxy alone. That runs none of their code."""
    path = join(before.folder, MANIFEST)
    added = sorted(_modules(patched.text(path)) - _modules(base.text(path)))
    if not added or join(before.folder, "vendor/modules.txt") in patched:
        return None
    for name, version in added:
        if not (re.fullmatch(r"\w[\w.~/-]*", name) and re.fullmatch(r"v\d[\w.+-]*", version)):
            raise UntestableError(f"`{name} {version}` is not a version of a module")
    required = "".join(f"require {name} {version}\n" for name, version in added)
    fetch = (
        "proxies=$(go env GOPROXY | tr ',|' '\\n\\n' | grep -vx direct | paste -sd,)\n"
        "export GOPROXY=${proxies:-off} GONOPROXY=none GOVCS='*:off' GOTOOLCHAIN=local GOWORK=off GOFLAGS=-mod=mod\n"
        "cd /tmp/module && go mod download all"
    )
    return Update([path], fetch=fetch, files={"/tmp/module/go.mod": File(f"module fetch\n{required}".encode())})


def _project(tree: Tree, folder: str, request: Request) -> Project:
    lines, variables = ["need go", _WORKING_COMPILER], {"GOPROXY": "off"}
    if request.installs and not folder and tree.enclosing and tree.enclosing.ecosystem == NAME:
        variables["GOWORK"] = f"{WORKSPACE}/go.work"
        member = shlex.quote(f"./{tree.enclosing.member}")
        lines.append(f"export GOWORK={WORKSPACE}/go.work; go work edit -dropuse={member} -use={ROOT} || exit")
    if join(folder, "vendor/modules.txt") not in tree:
        lines.append("go mod download || exit")
    has_tests = bool(tree.sources(folder, "_test.go"))
    least = _directives(tree.text(join(folder, MANIFEST)), "go")
    in_files = from_version_files(tree, folder, ("golang", "go"), ".go-version")
    return Project(
        NAME,
        folder,
        "Go modules",
        install="\n".join([*lines, _BUILD_DEPENDENCIES]),
        inputs=tuple(path for path in (join(place, name) for place in (folder, "") for name in _READ) if path in tree),
        tests=(in_folder(folder, "go test ./..."),) if has_tests else (),
        collect=(in_folder(folder, "go list -deps -test ./... >/dev/null"),) if has_tests else (),
        version=in_files or (WantedVersion(f">={least[0][0]}", join(folder, MANIFEST)) if least else None),
        variables=variables,
    )


def _directives(text: str, verb: str) -> list[list[str]]:
    """The words of each directive of one kind, whether it stands alone or in a block."""
    text = re.sub(r"//.*", "", text).replace('"', "")
    blocks = re.findall(rf"(?m)^\s*{verb}\b[ \t]*(?:\(([^)]*)\)|(.*))", text)
    return [line.split() for block, alone in blocks for line in (block or alone).splitlines() if line.strip()]


def _modules(text: str) -> set[tuple[str, str]]:
    """The modules that must be downloaded. One that is replaced by a folder need not be."""
    replaced = {words[0]: words[words.index("=>") + 1 :] for words in _directives(text, "replace") if "=>" in words}
    sources = [replaced.get(words[0], words) for words in _directives(text, "require")]
    return {(words[0], words[1]) for words in sources if len(words) == 2}
