"""Deciding what a repository's environment is, and which of its files that depends on."""

import hashlib
import os
import re
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from pathspec import GitIgnoreSpec

from ctxagent.common.digests import digest_of_value
from ctxagent.sandbox.environments import python as python_project
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import ChecksConfig, EnvironmentConfig

ENV = "/env"

_USES_PYTHON = re.compile(r"\b(pip3?|python3?|pytest|uv|poetry|pdm|tox)\b")
_QUIET_TERMINAL = {"PAGER": "cat", "GIT_PAGER": "cat", "TERM": "dumb", "NO_COLOR": "1", "LANG": "${LANG:-C.UTF-8}"}


@dataclass(frozen=True)
class EnvironmentRecipe:
    config: EnvironmentConfig
    script: str
    python: SpecifierSet | None
    """The versions that will do, if a virtual environment is to be made at /env before the script runs."""
    inputs: str
    """A digest of the files that the script's result depends on."""
    variables: dict[str, str]
    refusal: str | None = None
    """If given, only a cached result of the script will do. Without one, this is the error."""
    tests: tuple[str, ...] = ()
    """The commands that run the project's tests, by the conventions of its ecosystems. Each starts at /testbed."""

    def test_commands(self, checks: ChecksConfig) -> list[str]:
        """The commands that `checks` names, or else the detected ones."""
        named = [checks.test] if isinstance(checks.test, str) else checks.test
        return [command for command in (self.tests if named is None else named) if command.strip()]

    def setup_script(self, interpreter: str) -> str:
        if self.python is None:
            return self.script
        options = "" if self.script else "--without-pip"
        return f"{interpreter} -m venv {options} {ENV} || exit\nexport VIRTUAL_ENV={ENV}\n{self.script}"

    def cache_key(self, *base: str) -> str:
        return digest_of_value((self.setup_script(""), self.inputs, base), 24)


def choose_recipe(snapshot: Snapshot, config: EnvironmentConfig) -> EnvironmentRecipe:
    is_python = python_project.looks_like_python(snapshot)
    detected = is_python and config.setup is None and config.image is None
    script = python_project.install_script(snapshot) if detected else config.setup or ""
    script = "" if script.strip() == "true" else script  # Else each edit of the project would set up nothing anew.
    python = None
    if config.image is None and (is_python or config.python or _USES_PYTHON.search(script)):
        python = SpecifierSet(f"=={config.python}.*") if config.python else python_project.versions(snapshot)
    variables = _QUIET_TERMINAL | {"PATH": f"{ENV}/bin:$PATH:{ROOT}/node_modules/.bin", "PYTHONUNBUFFERED": "1"}
    # Python trusts bytecode whose source has the same size and second, as a fix and a `git stash` of it can.
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    if is_python:
        variables["PYTHONPATH"] = ":".join(python_project.import_roots(snapshot)) + "${PYTHONPATH:+:$PYTHONPATH}"
    patterns = config.setup_inputs
    if patterns is None and (detected or not script):
        patterns = python_project.INSTALL_INPUTS if script else []
    # A command of the user's may read any file, unless they say which.
    inputs = snapshot.digest if patterns is None else _digest(snapshot, patterns)
    tests = ("pytest",) if is_python and python_project.has_tests(snapshot) else ()
    return EnvironmentRecipe(config, script, python, inputs, variables, tests=tests)


def _digest(snapshot: Snapshot, patterns: list[str]) -> str:
    digest = hashlib.sha256()
    for path in GitIgnoreSpec.from_lines(patterns).match_files(snapshot.paths):
        if file := snapshot.read(str(path)):
            digest.update(os.fsencode(path) + b"\0" + hashlib.sha256(file.data).digest())
    return digest.hexdigest()
