"""The GitHub Action's main step: `ctxagent solve --pr`, and its result in the runner's terms.

It is given the issue's number alone. ctxagent fetches the text, which so meets no shell and no workflow expression.
Whoever can read the repository can read the log, the summary and the artifact, so all of it goes through a `Redactor`.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ctxagent.cli.options import overrides
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store import CtxagentError, load_config
from ctxagent.store.redacted_runs import copy_for_publishing
from ctxagent.store.secrets import redactor_for

BAD_INPUT = 2
FOLDERS = ("ctxagent-private-", "ctxagent-run-")
BOT = {"NAME": "github-actions[bot]", "EMAIL": "41898282+github-actions[bot]@users.noreply.github.com"}
# The token stays in the environment: out of every file, URL and command line.
CREDENTIAL_HELPER = """!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f"""


def main() -> int:
    try:
        arguments = solve_arguments()
    except ValueError as error:
        set_outputs({"status": "error"})
        annotate("error", redactor_for().for_publishing(str(error)))
        return BAD_INPUT
    redactor = redactor_like_solves(arguments)
    run, artifact = (Path(tempfile.mkdtemp(prefix=name, dir=os.environ["RUNNER_TEMP"])) for name in FOLDERS)
    set_outputs({"run": str(artifact)})
    code, result = solve([*arguments, "--pr", "--json", "--out", str(run)], redactor)
    write_atomically(run / "result.json", json.dumps(result).encode())
    if notes := copy_for_publishing(run, artifact, redactor):
        write_atomically(artifact / "redactions.txt", "".join(f"{note}\n" for note in notes).encode(errors="replace"))
    remove_tree(run)
    result = redactor.json_for_publishing(result)
    status, url = result["status"], result.get("pull_request") or ""
    set_outputs({"status": status, "pull-request": url, "branch": result.get("branch") or ""})
    if error := result.get("error"):
        annotate("error", error)
    elif status not in ("proven", "checked"):
        annotate("warning", "The fix is not proven." if status == "unproven" else "The model changed nothing.")
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a") as summary:
        print(f"### ctxagent: {status}\n\n{url or 'No pull request was opened.'}\n", file=summary)
        if notes:
            print("The artifact lacks secrets that the run holds, so it may not verify.", file=summary)
            print("Its `redactions.txt` names the files that differ or were withheld.", file=summary)
        elif url:
            print("To check it, download the artifact and run `ctxagent verify FOLDER --repo .`.", file=summary)
    return code


def solve_arguments() -> list[str]:
    """The runner does not enforce `required`, and a missing secret or variable is an empty string."""
    number = os.environ["INPUT_ISSUE"].strip().removeprefix("#")
    if not re.fullmatch(r"[0-9]{1,9}", number):
        raise ValueError("`issue` is not an issue's number. Run on an `issues` event, or set that input.")
    if not os.environ["CTXAGENT_MODEL_BASE_URL"].strip():
        raise ValueError("`base-url` is empty. Set it to your model's endpoint, and check the variable's name.")
    repo = Path(os.environ["GITHUB_WORKSPACE"], os.environ["INPUT_PATH"])
    if not (repo.is_dir() and any(repo.iterdir())):
        raise ValueError(f"{repo} holds no project. Run actions/checkout first, and check `path`.")
    try:
        options = shlex.split(os.environ["INPUT_OPTIONS"])
    except ValueError as error:
        raise ValueError(f"`options` cannot be read: {error}. Quote them as in a shell.") from None
    issue = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/issues/{number}"
    return [str(repo), issue, *options]


def redactor_like_solves(arguments: list[str]) -> Redactor:
    """One that knows what `solve` will know, from its options. `solve` reports any mistake in them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for option in ("--set", "--secret", "--let-in"):
        parser.add_argument(option, action="append", default=[])
    for option in ("--config", "--base-url"):
        parser.add_argument(option)
    config, values = None, []
    with contextlib.suppress(argparse.ArgumentError, CtxagentError, OSError):
        given, _ = parser.parse_known_args(arguments[2:])
        values += [os.environ.get(name, "") for name in given.secret]
        config = load_config(given.config, overrides(given.set, model={"base_url": given.base_url}))
        let_in = [*config.sandbox.let_in, *given.let_in]
        with contextlib.closing(take_snapshot(Path(arguments[0]), let_in=let_in)) as snapshot:
            values += snapshot.secrets
    return redactor_for(config, values)


def solve(arguments: list[str], redactor: Redactor) -> tuple[int, dict[str, Any]]:
    """Progress shows text from the issue and the model, and the runner would obey a `::command::` in it."""
    resume = secrets.token_hex(16)
    print(f"::stop-commands::{resume}", flush=True)
    command = [str(Path(sys.executable).with_name("ctxagent")), "solve", *arguments]
    # A wide log, since a token that is wrapped over two lines has no shape.
    env = git_environment() | {"COLUMNS": "10000"}
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, env=env, errors="replace") as process:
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
    """Lets git push to this server, and to no other, with the token."""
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


def annotate(level: str, message: str) -> None:
    escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    print(f"::{level} title=ctxagent::{escaped}")


if __name__ == "__main__":
    sys.exit(main())
