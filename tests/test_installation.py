"""Installed outside the checkout, from the last commit. It needs a package index."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.actions import ISSUE, WHOLE_FIX
from support.repos import git
from support.servers import ModelServer

pytestmark = pytest.mark.full

PROJECT = Path(__file__).parents[1]
MOST_BYTES = 160_000_000


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    if not (PROJECT / ".git").exists():
        pytest.skip("the project is no git clone")
    folder = tmp_path_factory.mktemp("sources")
    git(folder, "clone", str(PROJECT), "clone")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-qq", "--no-deps", "./clone"], cwd=folder, check=True)
    # pip 23 refuses a URL without a host.
    return {"wheel": str(next(folder.glob("*.whl"))), "git": f"ctxagent @ git+file://localhost{folder}/clone"}


@pytest.fixture
def call(tmp_path):
    """Runs a command in a folder that holds no source, with uv's tools kept there too."""
    places = {"UV_TOOL_DIR": str(tmp_path), "UV_TOOL_BIN_DIR": str(tmp_path / "bin"), "UV_PYTHON": sys.executable}
    env = os.environ | places | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": ""}

    def call(*command, code=0, **variables):
        done = subprocess.run(command, cwd=tmp_path, env=env | variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    return call


def test_the_wheel_holds_every_file_of_the_packages(sources, tmp_path):
    shutil.unpack_archive(sources["wheel"], tmp_path, "zip")
    packages = [folder.name for folder in (tmp_path / "ctxagent").iterdir()]
    committed = git(PROJECT, "ls-tree", "-r", "--name-only", "HEAD", *packages).split()
    assert set(packages) == {marker.parent.name for marker in PROJECT.glob("*/py.typed")}
    assert [name for name in committed if not (tmp_path / "ctxagent" / name).exists()] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_core_is_small_solves_and_names_the_command_for_an_extra(installer, source, sources, call, repo, tmp_path):
    program = tmp_path / "ctxagent/bin/ctxagent"
    if installer == "pip":
        call(sys.executable, "-m", "venv", "ctxagent")
        call(program.with_name("pip"), "install", sources[source])
    else:
        call("uv", "tool", "install", sources[source])
    assert sum(path.lstat().st_size for path in (tmp_path / "ctxagent").rglob("*")) < MOST_BYTES

    with ModelServer(WHOLE_FIX) as model:
        call(program, "solve", repo, ISSUE, "--base-url", model.url, "--out", "run")
    call(program, "verify", "run")
    call(program, "report", "run")
    assert "return a - b" in (tmp_path / "report.html").read_text()

    typed = {"_CTXAGENT_COMPLETE": "complete_bash", "COMP_WORDS": "ctxagent eval swebench --har", "COMP_CWORD": "3"}
    assert call(program, **typed).split() == ["--harness"]

    render = program, "pairs", "render", "--kind", "bars", "--count", "2", "--out", "pairs.jsonl", "--json"
    complaint = json.loads(call(*render, code=2))["error"]
    assert "`plots` extra" in complaint
    call(*shlex.split(complaint.partition("Install it: ")[2]))
    assert json.loads(call(*render))["pairs"]
