import shlex
import shutil
import subprocess

import pytest
import yaml

from support.command import ctxagent


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path / "it's 100% $HOME").mkdir()
    return folder


def printed(kind, repo, *options):
    done = ctxagent("nightly", "schedule", kind, "--repo", repo, "--preset", "smoke", "--at", "1:05", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.full
def test_the_cron_line_runs_a_night_on_that_repository(repo, home):
    *times, command = printed("cron", repo).split(maxsplit=5)
    assert times == ["5", "1", "*", "*", "*"] and "%" not in command.replace(r"\%", "")
    subprocess.run(["sh", "-c", command.replace(r"\%", "%")], env={"PATH": "/usr/bin:/bin"}, check=True)
    assert "Night 1: skipped" in (home / "nightly.log").read_text()


def test_the_cron_job_holds_the_arguments():
    repo = "https://example.com/a: b.git"
    job = yaml.safe_load(printed("kubernetes", repo, "--base-url", "http://vllm:8000/v1"))["spec"]
    (container,) = job["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert job["schedule"] == "5 1 * * *" and container["args"][:3] == ["nightly", "--repo", str(repo)]


def test_the_systemd_units(repo, tmp_path):
    service, timer = printed("systemd", repo).split("\n\n# ~/")
    command = next(line for line in service.split("\n") if line.startswith("ExecStart="))
    assert shlex.split(command)[3] == str(repo).replace("%", "%%").replace("$", "$$") and "01:05:00" in timer
    if shutil.which("systemd-analyze"):
        (tmp_path / "night.service").write_text(service)
        (tmp_path / "night.timer").write_text(f"# {timer}")
        subprocess.run(["systemd-analyze", "verify", tmp_path / "night.timer"], check=True)


@pytest.mark.parametrize(
    "options",
    [
        ["--at", "25:00"],
        ["kubernetes"],
        ["--set", "share.place=s3://id:key@runs"],
        ["--set", "nightly.webhook=https://example.com/key"],
    ],
)
def test_what_could_not_work_and_secrets_are_refused(repo, options):
    assert ctxagent("nightly", "schedule", "--repo", repo, *options).returncode == 2
