"""Brings a virtual environment to a patch's dependencies: `fetch` with the network, and then `install` without.

pip would follow an address in a package's metadata, and build what it finds there. So it is asked for one wheel at a
time, and the dependencies are walked here. This file runs on the project's Python, which may be as old as 3.8.
"""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name
from pip._vendor.packaging.version import Version

HOUSE = Path(sys.prefix, ".wheels")
MOST_WHEELS = 300


class CannotFetchError(Exception):
    pass


def pip(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-I", "-m", "pip", *arguments], cwd=tempfile.mkdtemp()).returncode == 0


def installed() -> dict[str, metadata.Distribution]:
    return {canonicalize_name(each.metadata["Name"] or ""): each for each in metadata.distributions()}


def applicable(lines: list[str] | None, extras: set[str]) -> list[Requirement]:
    requirements = [Requirement(line) for line in lines or []]
    return [r for r in requirements if not r.marker or any(r.marker.evaluate({"extra": x}) for x in ["", *extras])]


class Fetcher:
    def __init__(self, job: dict[str, Any], folder: Path, present: dict[str, metadata.Distribution]) -> None:
        self.job = job
        self.folder = folder
        self.present = present
        self.fetched: set[str] = set()
        self.walked: set[tuple[str, str]] = set()
        folder.mkdir(parents=True, exist_ok=True)

    def require(self, requirement: Requirement, afresh: bool = False) -> None:
        """Have a wheel for this requirement and for all that it needs. `afresh` disregards what is installed."""
        name = canonicalize_name(requirement.name)
        if name in self.job["own"]:
            return
        wanted = requirement.specifier
        for limit in applicable(self.job["limits"], set()):
            if canonicalize_name(limit.name) == name:
                wanted &= limit.specifier
        have = self.present.get(name)
        fits = have is not None and wanted.contains(have.version, prereleases=True)
        if requirement.url and not fits:
            raise CannotFetchError(f"{name} comes from an address, and not from the index")
        if name not in self.fetched and (afresh or not fits):
            pins = [pin for pin in self.job["pins"].get(name, []) if wanted.contains(pin, prereleases=True)]
            self.download(name, [f"=={pin}" for pin in sorted(pins, key=Version, reverse=True)] or [str(wanted)])
        elif not requirement.extras:
            return
        new = {(name, extra) for extra in ["", *requirement.extras]} - self.walked
        self.walked |= new
        for needed in applicable(self.present[name].requires, requirement.extras) if new else []:
            self.require(needed)

    def download(self, name: str, choices: list[str]) -> None:
        if len(self.fetched) >= MOST_WHEELS:
            raise CannotFetchError(f"it needs more than {MOST_WHEELS} packages")
        before = set(self.folder.iterdir())
        options = ["--no-deps", "--only-binary=:all:", f"--dest={self.folder}", *self.job["indexes"]]
        plain = [choice for choice in choices if re.fullmatch(r"[\w.*+!,<>=~]*", choice)]
        if not any(pip("download", *options, "--", name + choice) for choice in plain):
            raise CannotFetchError(f"the index gave no wheel for {name}{choices[0]}")
        (wheel,) = set(self.folder.iterdir()) - before
        (info,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
        self.fetched.add(name)
        self.present[name] = metadata.PathDistribution(info)


def fetch(job: dict[str, Any]) -> None:
    fetcher = Fetcher(job, HOUSE / "install", installed())
    for name in job["relocked"]:
        if name in fetcher.present and fetcher.present[name].version not in job["pins"][name]:
            fetcher.require(Requirement(name), afresh=True)
    for requirement in applicable(job["constraints"], set()):
        if canonicalize_name(requirement.name) in fetcher.present:
            fetcher.require(requirement)
    for requirement in applicable(job["changed"], set()):
        name = canonicalize_name(requirement.name)
        # Without a lock file, a new environment would get the newest version that fits.
        fetcher.require(requirement, afresh=name not in job["pins"] and name in job["was_limited"])
    tools = Fetcher(dict(job, limits=[], pins={}), HOUSE / "build", {})
    for requirement in applicable(job["build"], set()):
        try:
            tools.require(requirement)
        except CannotFetchError as error:
            print(error)  # The environment may have the build tool itself.


def unmet(own: list[str], rebuilt: list[str]) -> set[str]:
    """The requirements that do not hold. The metadata of the repository's packages counts only if it is up to date."""
    present, found = installed(), set()
    for name, distribution in present.items():
        for needed in applicable(distribution.requires, set()) if name not in own or name in rebuilt else []:
            other = canonicalize_name(needed.name)
            have = present.get(other)
            if other not in own and not (have and needed.specifier.contains(have.version, prereleases=True)):
                found.add(f"{name} needs {other}{needed.specifier}")
    return found


def install(job: dict[str, Any]) -> None:
    unmet_before = unmet(job["own"], job["own"])
    wheels = [str(wheel) for wheel in (HOUSE / "install").iterdir()]
    if wheels and not pip("install", "--no-index", "--no-deps", *wheels):
        raise CannotFetchError("pip could not install the wheels")
    present = installed()
    others = [each for name, each in present.items() if name not in job["own"] and name not in job["removed"]]
    used = {canonicalize_name(r.name) for each in others for r in applicable(each.requires, set())}
    if unused := [name for name in job["removed"] if name in present and name not in used]:
        pip("uninstall", "--yes", *unused)
    for folder in job["rebuild"].values():
        for stale in Path(folder).rglob("*.so") if job["is_compiled"] else []:
            if "node_modules" not in stale.parts:
                stale.unlink()
        options = ["install", "--no-index", "--no-deps", f"--find-links={HOUSE / 'build'}", "-e", folder]
        if not pip(*options) and not pip(*options, "--no-build-isolation"):
            print("ctxagent-warning: the project could not be built with the patch")
    for problem in sorted(unmet(job["own"], list(job["rebuild"])) - unmet_before):
        print(f"ctxagent-warning: {problem}, which is not installed")
    shutil.rmtree(HOUSE)


if __name__ == "__main__":
    try:
        {"fetch": fetch, "install": install}[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
    except CannotFetchError as error:
        sys.exit(f"ctxagent-warning: {error}")
