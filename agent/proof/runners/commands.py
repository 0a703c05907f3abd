"""Finding the call of a test runner in a command, also behind a script of `package.json`."""

import json
import posixpath
import re
import shlex

from ctxagent.agent.proof.runners.runner import Call, Runner, project_path
from ctxagent.common.shell_text import simple_commands
from ctxagent.sandbox.snapshot import Snapshot

_SCRIPT = re.compile(r"(?<![\w./-])(?:npm|pnpm|yarn)(?: -s| --silent)?(?: run(?:-script)?)? ([\w:.-]+)(?: --(?= ))?")
_ARGUMENTS = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[<>]&|[^'"\\;&|()\n])*""", re.DOTALL)
_REDIRECTION = re.compile(r"\s\d?[<>]+&?\s*[^\s'\"]+(?=\s|$)")
_SCRIPT_DEPTH = 4


def with_scripts_expanded(command: str, snapshot: Snapshot) -> str:
    """Replace `npm test` and the like by what they run, where a script leads to a test runner or to another script."""

    def expand(found: re.Match[str]) -> str:
        manifest = posixpath.join(folder_after(found.string[: found.start()]), "package.json")
        name = "test" if found[1] == "t" else found[1]
        try:
            scripts = json.loads(snapshot.text(manifest))["scripts"]
            steps = [str(scripts[step]) for step in (f"pre{name}", name) if step == name or step in scripts]
        except (ValueError, KeyError, TypeError):
            return found[0]
        return " && ".join(steps)

    expanded = command
    for _ in range(_SCRIPT_DEPTH):
        expanded = _SCRIPT.sub(expand, expanded)
    if expanded == command:
        return command
    return f'export PATH="node_modules/.bin:$PATH" && {expanded}'


def folder_after(command: str) -> str:
    """Follow a command's `cd`s from /testbed."""
    folder = ""
    for words in simple_commands(command):
        if words[0] == "cd" and len(words) == 2:
            folder = project_path(words[1], folder) or ""
    return folder


def written_call(command: str, runner: Runner, others: list[Runner]) -> Call | None:
    """Read the runner's call off the command. None unless it is the first call of any runner, and plain to read."""
    found = list(runner.program.finditer(command))
    if len(found) != 1:
        return None
    start, before = command[: found[0].end()], command[: found[0].start()]
    rest = _ARGUMENTS.match(command, found[0].end())
    arguments = _REDIRECTION.sub("", rest[0]) if rest else ""
    if re.search(r"[$`]", arguments) or re.search(
        r"[({`]|\b(if|for|while)\s", re.sub(r"\$\(.*?\)|\$\{.*?\}", "", start)
    ):
        return None
    if any(other.program.search(before) for other in others):
        return None
    try:
        shlex.split(start)  # An open quote means that the runner is inside `sh -c '...'`.
        return Call(start.strip(), shlex.split(arguments, comments=True), folder_after(before))
    except ValueError:
        return None


def logged_call(header: str) -> Call:
    """Parse a log's first line: the working folder, the runner's program and its arguments, separated by U+001F."""
    place, program, *arguments = [*header.split("\x1f"), ""] if "\x1f" not in header else header.split("\x1f")
    folder = project_path(place)
    change = "" if folder == "" else f"cd {shlex.quote(folder or place)} && "
    return Call(change + program, arguments, place if folder is None else folder)
