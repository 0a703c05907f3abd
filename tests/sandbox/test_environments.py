"""Set-up, and choosing a sandbox. These reach the package index."""

import shutil

import pytest

from ctxagent.sandbox.backends import open_backend
from ctxagent.store import InputError, SandboxError
from ctxagent.store.config import SandboxConfig
from support.repos import write_files

PYPROJECT = """
[project]
name = "shop"
version = "1"
dependencies = ["six"]
[project.optional-dependencies]
test = ["idna"]
docs = ["no-such-package-for-docs"]
"""


@pytest.fixture
def kind():
    return "bubblewrap"


def test_a_python_project_is_installed_with_its_test_tools_and_pytest(start, tmp_path):
    test = "import idna, shop, six\ndef test_it(): assert shop.__file__.startswith('/testbed/src')"
    box = start(
        write_files(tmp_path, {"pyproject.toml": PYPROJECT, "src/shop/__init__.py": "", "tests/test_a.py": test})
    )
    assert "1 passed" in box.output("pytest -q")
    assert box.output("python -c 'from importlib.metadata import version; print(version(\"shop\"))'") == "1\n"
    assert box.changes() == []
    assert box.workspace.environment.warnings == []


def test_a_missing_python_version_is_named(start, tmp_path):
    with pytest.raises(InputError, match=r"needs Python >=3\.99.*--python"):
        start(write_files(tmp_path, {"pyproject.toml": '[project]\nrequires-python = ">=3.99"'}))


def test_with_no_sandbox_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert open_backend(SandboxConfig()).name == "bubblewrap"
    with pytest.raises(SandboxError, match="--image needs Docker"):
        open_backend(SandboxConfig(), image="python:3.12")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"(?s)Install and start Docker.*apt install bubblewrap"):
        open_backend(SandboxConfig())


def test_an_older_bubblewrap_falls_back_to_copying(tmp_path, monkeypatch):
    script = f'#!/bin/sh\ncase "$*" in *--overlay*) exit 1;; esac\nexec {shutil.which("bwrap")} "$@"'
    (write_files(tmp_path, {"bwrap": script}) / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert "copying" in open_backend(SandboxConfig(kind="bubblewrap")).description
