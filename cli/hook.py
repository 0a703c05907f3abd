"""`ctxagent hook`. An agent waits for `run` twice in every turn, so whatever is slow to import is imported late."""

import contextlib
import functools
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Argument, Option

from ctxagent.agent.hooks.agents import AGENTS, AgentName, HookedAgent
from ctxagent.agent.hooks.baseline import find_root
from ctxagent.agent.hooks.turns import MAX_EVENT_BYTES, Feedback, Turn, answer_event
from ctxagent.common.errors import CtxagentError

Agent = Annotated[AgentName, Argument(metavar="AGENT", help="`codex`, `gemini` or `claude`.")]
Project = Annotated[
    bool, Option("--project", help="Use this repository's settings, which your team can share, and not your own.")
]
Kind = Annotated[
    Literal["change", "fix"],
    Option(metavar="KIND", help="With `change`, a turn must break nothing. With `fix`, its tests must also prove it."),
]
# Claude Code ends a turn by itself at the eighth refusal in a row, and the user would get no verdict.
Rounds = Annotated[int, Option(metavar="N", min=0, max=7, help="How often the agent may be sent back in one turn.")]
Timeout = Annotated[int, Option(metavar="S", min=1, max=86_400, help="The time limit for one check, with its set-up.")]

_ROUNDS, _SECONDS = 3, 900
_AS_INSTALLED = rf"({'|'.join(AGENTS)})(?: --kind=(change|fix) --rounds=([0-7]) --timeout=([1-9][0-9]{{0,4}}))?"


def install(
    agent: Agent, project: Project = False, kind: Kind = "change", rounds: Rounds = _ROUNDS, timeout: Timeout = _SECONDS
) -> None:
    """Make an agent pass `ctxagent check` before it stops. Your other settings stay as they are."""
    from ctxagent.agent.hooks.install import disabling_setting, has_hook, install_hook
    from ctxagent.cli.output import Printer
    from ctxagent.cli.running import reported_errors

    hooked, out = AGENTS[agent], Printer()
    # An agent may lack your shell's PATH, but a shared file cannot name a place on your machine.
    program = "ctxagent" if project else str(Path(sys.argv[0]).absolute())
    command = [program, "hook", "run", agent, f"--kind={kind}", f"--rounds={rounds}", f"--timeout={timeout}"]
    with reported_errors():
        file = _settings_file(hooked, project)
        is_new = install_hook(hooked, file, command, timeout)
        switch = disabling_setting(hooked, file)
    out.line(f"Added the hook to {file}." if is_new else f"The hook is already in {file}.")
    if switch:
        out.line((f"`{switch}` in that file turns all hooks off. Remove it, or nothing will be checked.", "yellow"))
    with contextlib.suppress(CtxagentError):  # There may be no project here, or the other file may be damaged.
        if (other := _settings_file(hooked, not project)) != file and has_hook(hooked, other):
            out.line((f"The hook is in {other} too, so it would run twice. Uninstall one of them.", "yellow"))
    out.line(hooked.last_step)
    out.line(f"To undo this, run `ctxagent hook uninstall {agent}{' --project' if project else ''}`.")


def uninstall(agent: Agent, project: Project = False) -> None:
    """Take the hook out of an agent's settings. Your other settings stay as they are."""
    from ctxagent.agent.hooks.install import uninstall_hook
    from ctxagent.cli.output import Printer
    from ctxagent.cli.running import reported_errors

    with reported_errors():
        file = _settings_file(AGENTS[agent], project)
        was_there = uninstall_hook(AGENTS[agent], file)
    elsewhere = "For your own settings, drop --project." if project else "For a repository's settings, add --project."
    Printer().line(f"Removed the hook from {file}." if was_there else f"The hook is not in {file}. {elsewhere}")


def run(agent: Agent, kind: Kind = "change", rounds: Rounds = _ROUNDS, timeout: Timeout = _SECONDS) -> None:
    """Answer the hook event on standard input. The agent calls this at each prompt and each stop.

    It prints its answer as JSON, and exits 0 even if it reaches no verdict.
    """
    event = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    print(json.dumps(answer_event(AGENTS[agent], event, rounds, functools.partial(_check, kind, timeout))))


def run_if_as_installed(arguments: list[str]) -> bool:
    """Call `run` if its arguments are as `install` writes them. Typer would load pydantic, and double the time."""
    if found := re.fullmatch(_AS_INSTALLED, " ".join(arguments)):
        agent, kind = cast(AgentName, found[1]), cast(Kind, found[2] or "change")
        run(agent, kind, int(found[3] or _ROUNDS), int(found[4] or _SECONDS))
    return found is not None


def _settings_file(agent: HookedAgent, of_project: bool) -> Path:
    return find_root(Path.cwd()) / agent.settings if of_project else agent.users_settings()


def _check(kind: str, timeout: int, turn: Turn) -> Feedback | None:
    from ctxagent.cli.check import check_turn

    return check_turn(turn, kind, timeout)
