"""Choosing the groups, extras and requirements files that a Python project's tests and checks need."""

import functools
import posixpath
import re
import sys
from dataclasses import dataclass

from ctxagent.sandbox.environments.ecosystem import Request
from ctxagent.sandbox.environments.python_manifests import Manifest, name_of, requirement_lines
from ctxagent.sandbox.environments.tree import Tree, join

MOST_FILES_READ = 300

_FOR_CHECKING = r"(dev(el(op(ment)?)?)?|(unit.?)?test(s|ing)?|lint(ing|ers?)?|typ(es?|ing|e.?check(ing)?)|mypy)"
_GROUP = re.compile(rf"{_FOR_CHECKING}|checks?|qa|quality|style|format(ting)?|tests_require")
_NOT_FOR_CHECKING = re.compile(r"(doc|bench|release|publish|deploy|example|notebook).*")
_REQUIREMENTS = re.compile(r"(requirements[-_./]([\w-]+)|([\w-]+)[-_./]requirements)\.txt")
_BASE_REQUIREMENTS = ("base", "main", "common", "local", "requirements")
_IMPORT = re.compile(r"\n([ \t]*+)(?:from ([\w.]+) import \(?([\w, ]*)|import ([\w., ]+))")
_OPTIONAL_IMPORT = re.compile(r"""importorskip\(["']([\w.]+)""")
_MODULES = {
    "pyyaml": "yaml",
    "pillow": "pil",
    "beautifulsoup4": "bs4",
    "scikit-learn": "sklearn",
    "scikit-image": "skimage",
    "opencv-python": "cv2",
    "attrs": "attr",
    "pyjwt": "jwt",
    "pyopenssl": "openssl",
    "pycryptodome": "crypto",
    "protobuf": "google",
    "djangorestframework": "rest_framework",
}


@dataclass(frozen=True)
class Needs:
    groups: list[str]
    extras: list[str]
    files: list[str]
    """Requirements files, relative to the project."""


def choose_needs(tree: Tree, manifests: list[Manifest], request: Request) -> Needs:
    """Take what is named for testing or linting, and then whatever brings a tool or a module that is still lacking."""
    folder = manifests[0].folder
    offers: dict[tuple[str, str], list[str]] = {}
    for manifest in manifests:
        for kind, sets in (("group", manifest.groups), ("extra", manifest.extras)):
            for name, packages in sets.items():
                offers.setdefault((kind, name), []).extend(packages)
    defaults = {name for manifest in manifests for name in manifest.default_groups if not _NOT_FOR_CHECKING.match(name)}
    chosen = {key for key in offers if _GROUP.fullmatch(key[1].lower()) or (key[0] == "group" and key[1] in defaults)}
    for path in (path.removeprefix(f"{folder}/") for path in tree.sources(folder, ".txt") if "requirements" in path):
        found = _REQUIREMENTS.fullmatch(path)
        if found or path == "requirements.txt":
            offers["file", path] = list(requirement_lines(tree, join(folder, path), set()))
            if not found or _GROUP.fullmatch(found[2] or found[3]) or found[2] in _BASE_REQUIREMENTS:
                chosen.add(("file", path))

    def provided(packages: list[str]) -> set[str]:
        return {module for package in packages for module in _modules_of(name_of(package))}

    have = provided([package for manifest in manifests for package in manifest.dependencies])
    have |= provided([manifest.name or "" for manifest in manifests] + [p for key in chosen for p in offers[key]])
    # The smallest first, so that an extra called `all` comes only for what no other one has.
    others = sorted(offers.keys() - chosen, key=lambda key: (len(offers[key]), key))
    if others and request.installs:
        wanted = {word.replace("-", "_") for word in request.tools} | imported_by_tests(tree, folder)
        for key in others:
            if (wanted - have) & provided(offers[key]):
                chosen.add(key)
                have |= provided(offers[key])
    groups, extras, files = ([name for k, name in sorted(chosen) if k == kind] for kind in ("group", "extra", "file"))
    return Needs(groups, extras, sorted(files, key=lambda path: path != "requirements.txt"))


def test_files(tree: Tree, folder: str) -> list[str]:
    named = [path for path in tree.sources(folder, ".py") if "test" in path]
    endings = ("_test.py", "/test.py", "/tests.py", "/conftest.py")
    return [path for path in named if path.startswith("test_", path.rfind("/") + 1) or f"/{path}".endswith(endings)]


def imported_by_tests(tree: Tree, folder: str) -> set[str]:
    """The outside modules that the tests import, or that the project's modules which they import cannot do without."""
    pending = sorted(test_files(tree, folder), key=lambda path: path.count("/"))[:MOST_FILES_READ]
    tests, seen, modules = len(pending), set(pending), set()

    @functools.cache
    def own_files(root: str, module: str) -> list[str]:
        steps = module.split(".")
        stems = [f"{root}/{'/'.join(steps[: end + 1])}".lstrip("/") for end in range(len(steps))]
        return [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py") if file in tree]

    for number, path in enumerate(pending):
        roots = {folder, join(folder, "src"), path.partition("tests/")[0] + "src", posixpath.dirname(path)}
        for module in sorted(_imports(tree.text(path), path, at_any_depth=number < tests)):
            own = sorted(file for root in roots for file in own_files(root, module))
            if not own:
                modules.add(module.partition(".")[0].lower())
            for file in own:
                if file not in seen and len(seen) < tests + MOST_FILES_READ // 3:
                    seen.add(file)
                    pending.append(file)
    return modules


def _imports(text: str, path: str, *, at_any_depth: bool) -> set[str]:
    """Dotted names outside the standard library. A relative import is named from the repository's root."""
    found = set(_OPTIONAL_IMPORT.findall(text))
    for indent, origin, names, plain in _IMPORT.findall(f"\n{text}"):
        if indent and not at_any_depth:
            continue
        if dots := len(origin) - len(origin.lstrip(".")):
            origin = ".".join(filter(None, [*path.split("/")[:-dots], origin[dots:]]))
        words = [name.split()[0] for name in (names or plain).split(",") if name.strip()]
        found |= {f"{origin}.{word}".strip(".") for word in words or [""]}
    return {name for name in found if name and name.partition(".")[0] not in sys.stdlib_module_names}


def _modules_of(package: str) -> set[str]:
    """The names under which a package is likely to be imported or run."""
    short = re.sub(r"^python-|^py(?=\w{4})|-(python|binary|cffi|py)$", "", package)
    return {name.replace("-", "_") for name in (package, short, _MODULES.get(package, package))}
