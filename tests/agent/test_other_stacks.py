"""Whole runs on Docker, and on a real JavaScript package."""

import json
import shutil
import subprocess
import zipfile

import pytest

from ctxagent.sandbox.docker.engine import OWNER_LABEL, connect, owner
from support.actions import CALC, WHOLE_FIX, bash, cite, edit, fix, submit, view, write
from support.command import CTXAGENT, ctxagent, wait_until
from support.docker import IMAGE, needs_docker
from support.repos import make_repo, write_files
from support.servers import ModelServer

pytestmark = pytest.mark.full


def containers():
    return connect(60).containers(all=True, filters={"label": f"{OWNER_LABEL}={owner()}"})


@needs_docker
def test_a_whole_solve_on_docker(run):
    check = bash("python3 -c 'from calc import add; assert add(2, 3) == 5'")
    unseen = bash("sed -i s/label/name/ calc.py")
    solved = run(view(), unseen, fix(), check, submit("o4"), sandbox={"kind": "auto"}, environment={"image": IMAGE})
    assert (solved.result.status, solved.result.refusals) == ("proven", ["no_evidence"])
    assert (solved.trajectory.briefing.sandbox, solved.patched_files) == ("docker", ["calc.py"])
    assert "name" not in solved.patch
    wait_until(lambda: not containers())


@needs_docker
def test_a_container_that_outlives_a_killed_run_is_swept(repo):
    with ModelServer([WHOLE_FIX[0], bash("touch /tmp/sleeping; sleep 1000")]) as server:
        options = ["--base-url", server.url, "--sandbox", "docker", "--image", IMAGE, "--command-timeout", "1000"]
        with subprocess.Popen([CTXAGENT, "solve", repo, "An issue", *options]) as solving:
            try:
                wait_until(lambda: len(server.completions) == 2, seconds=600)
                (container,) = containers()
                wait_until(lambda: "/tmp/sleeping" in str(connect(60).diff(container["Id"])))
            finally:
                solving.kill()
    assert containers()
    assert ctxagent("doctor", "--sandbox", "docker", "--model", "manual").returncode == 0
    wait_until(lambda: not containers())


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_a_real_javascript_package(run, tmp_path):
    """wrap-ansi 6.0.0 leaves a carriage return behind when it wraps text with Windows line ends."""
    subprocess.run("npm pack wrap-ansi@6.0.0 && tar -xzf *.tgz", shell=True, cwd=tmp_path, check=True)
    line = ".split('\\n')"
    solved = run(
        write("repro.js", "require('assert').equal(require('.')('ab\\r\\ncd', 9, {trim: false}), 'ab\\ncd');"),
        bash("node repro.js"),
        bash("tail -n 8 index.js"),
        edit("index.js", line, f".replace(/\\r\\n/g, '\\n')\n\t\t{line}", cite("o3", line)),
        bash("node repro.js"),
        submit("o5"),
        repo=tmp_path / "package",
        issue="Windows line ends are not normalised.",
        environment={"setup": "npm install --omit=dev --legacy-peer-deps"},
    )
    assert solved.replies["o2"].exit_code == 1
    assert (solved.result.status, solved.patched_files) == ("proven", ["index.js"])


@needs_docker
def test_a_detected_environment_is_installed_in_the_dev_containers_image(run, tmp_path):
    files = {"calc.py": CALC, "requirements.txt": "--no-index\n./five-1-py3-none-any.whl\n"}
    repo = write_files(tmp_path / "detected", files | {".devcontainer.json": json.dumps({"image": IMAGE})})
    with zipfile.ZipFile(repo / "five-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("five.py", "FIVE = 5\n")
        wheel.writestr("five-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: five\nVersion: 1\n")
        wheel.writestr("five-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("five-1.dist-info/RECORD", "")
    proof = bash("python -c 'import calc, five; assert calc.add(2, 3) == five.FIVE'")
    solved = run(view(), fix(), proof, submit("o3"), repo=make_repo(repo, {}), sandbox={"kind": "docker"})
    assert solved.result.status == "proven", solved.notices
