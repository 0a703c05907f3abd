"""The GitHub Action's main step: `ctxagent solve --pr`, `revise --pr` or `check`, reported in the runner's terms.

No text of an issue or a comment meets a shell or a workflow expression: ctxagent fetches it, or reads the event's file.
Whoever can read the repository can read the log, the summary and the artifact, so all of it goes through a `Redactor`.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.delivery.annotations import annotations
from ctxagent.agent.delivery.pull_request import fenced, verdict_parts
from ctxagent.agent.issues.github import GitHubRepo
from ctxagent.agent.issues.issue import GitHubLink
from ctxagent.agent.issues.pull_requests import read_pull
from ctxagent.agent.result import SUCCESSES, Result, result_of
from ctxagent.cli.options import overrides
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable
from ctxagent.sandbox.git import place_in_repository, succeeds
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store import CtxagentError, InputError, load_config, read_trajectory
from ctxagent.store.redacted_runs import copy_for_publishing
from ctxagent.store.secrets import redactor_for

FOLDERS = ("ctxagent-private-", "ctxagent-run-")
BOT = {"NAME": "github-actions[bot]", "EMAIL": "41898282+github-actions[bot]@users.noreply.github.com"}
# The token stays in the environment: out of every file, URL and command line.
CREDENTIAL_HELPER = """!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f"""
COMMAND = re.compile(r"\s*/ctxagent(?:\s+|$)(.*)", re.DOTALL)
ANNOTATIONS_OF_A_LEVEL = 10  # GitHub shows no more from one step.
MAX_SUMMARY_CHARS = 250_000  # GitHub drops a summary of over 1 MiB.


class Job(NamedTuple):
    """A command of ctxagent for the `project`. `stdin` is the message for `revise`, and `pull` its pull request."""

    arguments: list[str]
    project: Path
    options: list[str]
    stdin: str = ""
    pull: int | None = None


class Skipped(Exception):
    """The event asks nothing of ctxagent, or comes from someone who may not ask."""


def main() -> int:
    mode = os.environ["INPUT_MODE"].strip()
    try:
        if mode not in JOBS:
            raise InputError("`mode` is none of solve, revise and check. Set it to one of them.")
        job = JOBS[mode]()
    except Skipped as why:
        set_outputs({"status": "skipped"})
        annotate("notice", str(why))
        return 0
    except CtxagentError as error:
        set_outputs({"status": "error"})
        annotate("error", redactor_for().for_publishing(str(error)))
        return error.exit_code
    redactor = redactor_like_ctxagents(job)
    run, artifact = (Path(tempfile.mkdtemp(prefix=name, dir=os.environ["RUNNER_TEMP"])) for name in FOLDERS)
    set_outputs({"run": str(artifact)})
    code, result = run_ctxagent([*job.arguments, *job.options, "--json", "--out", str(run)], job.stdin, redactor)
    write_atomically(run / "result.json", json.dumps(result).encode())
    if notes := copy_for_publishing(run, artifact, redactor):
        write_atomically(artifact / "redactions.txt", "".join(f"{note}\n" for note in notes).encode(errors="replace"))
    end = read_trajectory(run).end if mode == "check" and not result.get("error") else None
    remove_tree(run)
    result = redactor.json_for_publishing(result)
    outputs = {
        name: result.get(name.replace("-", "_")) or "" for name in ("status", "pull-request", "branch", "pushed")
    }
    set_outputs(outputs)
    if error := result.get("error"):
        annotate("error", error)
    if end:
        return report_check(result_of(end, b"", "", artifact), job.project, redactor)
    report_run(result, job, is_redacted=bool(notes))
    return code


def solve_job() -> Job:
    """The runner does not enforce `required`, and a missing secret or variable is an empty string."""
    number = os.environ["INPUT_ISSUE"].strip().removeprefix("#")
    if not re.fullmatch(r"[0-9]{1,9}", number):
        raise InputError("`issue` is not an issue's number. Run on an `issues` event, or set that input.")
    require_model()
    project, options = project_and_options()
    issue = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/issues/{number}"
    return Job(["solve", str(project), issue, "--pr"], project, options)


def revise_job() -> Job:
    """This job holds the key and a token that can write. So only the team can start it, and never on a fork's code."""
    event = read_event("issue_comment")
    command = COMMAND.fullmatch(event["comment"]["body"] or "")
    # Someone else may have edited a comment, and the event would still name its author.
    if event["action"] != "created" or not command or not event["issue"].get("pull_request"):
        raise Skipped("This is not a new comment on a pull request that begins with /ctxagent.")
    repo, number = GitHubRepo(os.environ["GITHUB_REPOSITORY"]), int(event["issue"]["number"])
    if not repo.can_write(event["comment"]["user"]["login"]):
        raise Skipped("Only someone with write access to this repository can use /ctxagent.")
    try:
        pull = read_pull(GitHubLink(repo, number, is_pull_request=True))
        if pull.is_from_fork:
            raise InputError(
                "This pull request is from a fork, whose code never runs in a job that holds a secret or a token that "
                f"can write. Run `ctxagent revise {pull.url}` on your own machine."
            )
        require_model()
        project, options = project_and_options()
    except InputError as error:
        tell_commenter(number, redactor_for().for_publishing(str(error)))
        raise
    return Job(["revise", pull.url, "-", "--repo", str(project), "--pr"], project, options, command[1], number)


def check_job() -> Job:
    """Only `pull_request` gives a fork's job no secret and no token that can write."""
    base = read_event("pull_request")["pull_request"]["base"]
    if os.environ["INPUT_FAIL_ON"] not in ("regression", "unproven"):
        raise InputError("`fail-on` is neither regression nor unproven. Set it to one of them.")
    project, options = project_and_options()
    # The event's commit may be older than the one that a checked-out merge was made with.
    branch = f"refs/remotes/origin/{base['ref']}"
    has_branch = succeeds(project, "rev-parse", "--verify", branch)
    return Job(["check", str(project), "--base", branch if has_branch else base["sha"]], project, options)


JOBS = {"solve": solve_job, "revise": revise_job, "check": check_job}


def read_event(name: str) -> Any:
    if os.environ["GITHUB_EVENT_NAME"] != name:
        raise InputError(f"This mode runs only on the `{name}` event. Change `on:` in the workflow.")
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def require_model() -> None:
    if not os.environ["CTXAGENT_MODEL_BASE_URL"].strip():
        raise InputError("`base-url` is empty. Set it to your model's endpoint, and check the variable's name.")


def project_and_options() -> tuple[Path, list[str]]:
    project = Path(os.environ["GITHUB_WORKSPACE"], os.environ["INPUT_PATH"])
    if not (project.is_dir() and any(project.iterdir())):
        raise InputError(f"{project} holds no project. Run actions/checkout first, and check `path`.")
    try:
        return project, shlex.split(os.environ["INPUT_OPTIONS"])
    except ValueError as error:
        raise InputError(f"`options` cannot be read: {error}. Quote them as in a shell.") from None


def report_run(result: dict[str, Any], job: Job, *, is_redacted: bool) -> None:
    """Sum up what `solve` or `revise` did. The evidence is on the pull request."""
    status, error, url = result["status"], result.get("error"), result.get("reply") or result.get("pull_request")
    if job.pull and not result.get("reply"):
        tell_commenter(job.pull, error or "The job was cancelled.")
    if not error and status not in SUCCESSES:
        annotate("warning", "The fix is not proven." if status == "unproven" else "The model changed nothing.")
    parts = [f"### ctxagent: {status}", url or (fenced(error) if error else "No pull request was opened.")]
    if is_redacted:
        parts.append(
            "The artifact lacks secrets that the run holds, so it may not verify. "
            "Its `redactions.txt` names the files that differ or were withheld."
        )
    elif url:
        parts.append("To check it, download the artifact and run `ctxagent verify FOLDER --repo .`.")
    write_summary(parts)


def report_check(result: Result, project: Path, redactor: Redactor) -> int:
    """Write the verdict as the job's summary and as annotations, and return the step's exit code."""
    hide, prefix, written = redactor.for_publishing, place_in_repository(project)[1], Counter[str]()
    for note in annotations(result, project):
        written[note.level] += 1
        if written[note.level] <= ANNOTATIONS_OF_A_LEVEL:
            place = {"file": note.path and hide(prefix + note.path), "line": note.line}
            annotate(note.level, hide(note.message), f"ctxagent: {note.title}", **place)
    parts = ["Nothing differs from the base."] if result.status == "no_patch" else verdict_parts(result, hide)
    write_summary([f"### ctxagent check: {result.status}", *parts, "The artifact's `report.html` has the details."])
    is_unproven = result.status == "unproven" and os.environ["INPUT_FAIL_ON"] == "unproven"
    return int(result.verdict.breaks_something or is_unproven)


def tell_commenter(number: int, problem: str) -> None:
    """A job that a comment started is not shown on the pull request, so its failure would go unnoticed."""
    with contextlib.suppress(InputError):  # The job's own annotation says the same.
        GitHubRepo(os.environ["GITHUB_REPOSITORY"]).comment(number, f"`/ctxagent` did not finish.\n\n{fenced(problem)}")


def redactor_like_ctxagents(job: Job) -> Redactor:
    """One that knows what ctxagent will know, from its options. ctxagent reports any mistake in them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for option in ("--set", "--secret", "--let-in"):
        parser.add_argument(option, action="append", default=[])
    for option in ("--config", "--base-url"):
        parser.add_argument(option)
    config, values = None, []
    with contextlib.suppress(argparse.ArgumentError, CtxagentError, OSError):
        given, _ = parser.parse_known_args(job.options)
        values += [os.environ.get(name, "") for name in given.secret]
        config = load_config(given.config, overrides(given.set, model={"base_url": given.base_url}))
        let_in = [*config.sandbox.let_in, *given.let_in]
        with contextlib.closing(take_snapshot(job.project, let_in=let_in)) as snapshot:
            values += snapshot.secrets
    return redactor_for(config, values)


def run_ctxagent(arguments: list[str], stdin: str, redactor: Redactor) -> tuple[int, dict[str, Any]]:
    """Progress shows text from the issue and the model, and the runner would obey a `::command::` in it."""
    resume = secrets.token_hex(16)
    print(f"::stop-commands::{resume}", flush=True)
    command = [str(Path(sys.executable).with_name("ctxagent")), *arguments]
    # A wide log, since a token that is wrapped over two lines has no shape.
    env = git_environment() | {"COLUMNS": "10000"}
    with tempfile.TemporaryFile() as message, tempfile.TemporaryFile() as output:
        message.write(encodable(stdin).replace("\0", "").encode())
        message.seek(0)
        streams: dict[str, Any] = {"stdin": message, "stdout": output, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=env, errors="replace", **streams) as process:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: process.terminate())
            # On the same stream, or the runner could read the progress before the line above.
            for text in redactor.lines_for_publishing(process.stderr or ()):
                print(text, end="", flush=True)
        output.seek(0)
        printed = output.read()
    print(f"\n::{resume}::", flush=True)
    try:
        return process.returncode, json.loads(printed)
    except ValueError:
        return 3, {"status": "error", "error": f"ctxagent gave no result (exit code {process.returncode})."}


def git_environment() -> dict[str, str]:
    """Lets git fetch from and push to this server, and to no other, with the token."""
    env = {f"GIT_{role}_{part}": value for role in ("AUTHOR", "COMMITTER") for part, value in BOT.items()}
    env |= os.environ
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    # The empty value drops the machine's own helpers, which might store the token.
    for index, helper in enumerate(["", CREDENTIAL_HELPER], first):
        env[f"GIT_CONFIG_KEY_{index}"] = f"credential.{env['GITHUB_SERVER_URL']}.helper"
        env[f"GIT_CONFIG_VALUE_{index}"] = helper
    return env | {"GIT_CONFIG_COUNT": str(first + 2)}


def set_outputs(values: dict[str, str]) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a") as file:
        file.writelines(f"{name}={' '.join(value.splitlines())}\n" for name, value in values.items())


def write_summary(parts: list[str]) -> None:
    """Write as many whole paragraphs as fit."""
    sizes = itertools.accumulate(map(len, parts))
    kept = [part for part, size in zip(parts, sizes, strict=True) if size <= MAX_SUMMARY_CHARS]
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8", errors="replace") as summary:
        print("\n\n".join(kept), file=summary)


def annotate(level: str, message: str, title: str = "ctxagent", **place: object) -> None:
    """Write a workflow command. Its text is escaped so that it can neither end the command nor begin another."""

    def escaped(text: object, special: str) -> str:
        return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", encodable(str(text)))

    properties = ",".join(
        f"{name}={escaped(value, ':,')}" for name, value in {"title": title, **place}.items() if value
    )
    print(f"::{level} {properties}::{escaped(message, '')}")


if __name__ == "__main__":
    sys.exit(main())
