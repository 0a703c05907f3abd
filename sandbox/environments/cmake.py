"""C and C++ projects, built by CMake and tested by CTest."""

import re

from ctxagent.sandbox.environments.ecosystem import Project, Request, UntestableError, Update, in_folder
from ctxagent.sandbox.environments.tree import Tree, join, outermost

NAME = "CMake"
VERSION_COMMAND = "cmake --version"
MANIFEST = "CMakeLists.txt"
SOURCES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")
MISSING = r"Could NOT find (\w+)|package configuration file provided by\s+\"(\w+)\"|No (CMAKE_\w+_COMPILER) could be"

# In the home folder, so that no build is seen as a change or reaches a fork. Each fork builds its own sources.
_BUILDS = "~/.cache/cmake"
_DOWNLOADS = re.compile(r"(?i)\b(?:FetchContent_Declare|CPMAddPackage|ExternalProject_Add)\s*\([^)]*\)")
_TEST_OPTION = re.compile(r"(?i)\boption\s*\(\s*((?:\w*_)?(?:BUILD|ENABLE|WITH)_(?:\w*_)?(?:UNIT_?)?TEST(?:S|ING)?)\s")


def projects(tree: Tree, request: Request) -> list[Project]:
    return [_project(tree, folder) for folder in outermost(tree.project_folders(MANIFEST))]


def workspace_patterns(tree: Tree, folder: str) -> list[str]:
    return []


def package_name(tree: Tree, folder: str) -> str | None:
    return None


def affects(path: str) -> bool:
    return path.endswith((MANIFEST, ".cmake"))


def update(before: Project, after: Project, base: Tree, patched: Tree, changed: list[str]) -> Update | None:
    if any(set(_DOWNLOADS.findall(patched.text(path))) - set(_DOWNLOADS.findall(base.text(path))) for path in changed):
        raise UntestableError("CMake would have to download from an address that the patch gives")
    return None


def _project(tree: Tree, folder: str) -> Project:
    scripts = {path: tree.text(path) for path in tree.under(folder) if affects(path)}
    downloading = tuple(path for path, text in scripts.items() if _DOWNLOADS.search(text))
    has_tests = any(re.search(r"(?i)enable_testing\s*\(|include\s*\(\s*CTest", text) for text in scripts.values())
    place = f"{_BUILDS}/{re.sub(r'[^A-Za-z0-9]', '-', folder) or 'root'}"
    options = [name for name in _TEST_OPTION.findall(scripts[join(folder, MANIFEST)]) if "FUZZ" not in name.upper()]
    configure = " ".join([f"cmake -S . -B {place}/build", *(f"-D{name}=ON" for name in dict.fromkeys(options))])
    install = ""
    if downloading:
        configure += f" -DFETCHCONTENT_BASE_DIR={place.replace('~', '$HOME')}/downloads"
        install = f"need cmake\n{configure} || exit\nrm -rf {place}/build {place}/downloads/*-build"
        configure += " -DFETCHCONTENT_FULLY_DISCONNECTED=ON"
    test = (
        f"{configure} && cmake --build {place}/build -j $(nproc) && ctest --test-dir {place}/build --output-on-failure"
    )
    return Project(
        NAME,
        folder,
        "CMake",
        install=install,
        inputs=downloading,
        may_be_incidental=True,
        tests=(in_folder(folder, test),) if has_tests else (),
        collect=(in_folder(folder, configure),) if has_tests else (),
    )
