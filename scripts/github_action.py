"""The GitHub Action's main step: `ctxagent solve --pr`, and its result in the runner's terms.

It is given the issue's number alone. ctxagent fetches the text, which so meets no shell and no workflow expression.
"""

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

BAD_INPUT = 2
BOT = {"NAME": "github-actions[bot]", "EMAIL": "41898282+github-actions[bot]@users.noreply.github.com"}
# The token stays in the environment: out of every file, URL and command line.
CREDENTIAL_HELPER = """!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f"""


def main() -> int:
    try:
        arguments = solve_arguments()
    except ValueError as error:
        set_outputs({"status": "error"})
        annotate("error", str(error))
        return BAD_INPUT
    run = Path(tempfile.mkdtemp(prefix="ctxagent-run-", dir=os.environ["RUNNER_TEMP"]))
    set_outputs({"run": str(run)})  # First, so that a run which is killed is still kept.
    code, result = solve([*arguments, "--pr", "--json", "--out", str(run)])
    (run / "result.json").write_text(json.dumps(result))
    status, url = result["status"], result.get("pull_request") or ""
    set_outputs({"status": status, "pull-request": url, "branch": result.get("branch") or ""})
    if error := result.get("error"):
        annotate("error", error)
    elif status != "proven":
        annotate("warning", "The fix is not proven." if status == "unproven" else "The model changed nothing.")
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a") as summary:
        print(f"### ctxagent: {status}\n\n{url or 'No pull request was opened.'}\n", file=summary)
        if url:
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


def solve(arguments: list[str]) -> tuple[int, dict[str, Any]]:
    """Progress shows text from the issue and the model, and the runner would obey a `::command::` in it."""
    resume = secrets.token_hex(16)
    print(f"::stop-commands::{resume}", flush=True)
    command = [str(Path(sys.executable).with_name("ctxagent")), "solve", *arguments]
    # One stream, or the runner could read the progress before the line above.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=sys.stdout, env=git_environment()) as process:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: process.terminate())
        printed, _ = process.communicate()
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
