"""The agents that can be hooked. They share one layout of settings and events, and differ in these details."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

AgentName = Literal["codex", "gemini", "claude"]


class HookedAgent(NamedTuple):
    name: AgentName
    title: str
    settings: str
    """The file that lists hooks, under a home folder or a project."""
    variable: str
    moved_settings: str
    """The same file, under the folder that `variable` names."""
    prompt_event: str = "UserPromptSubmit"
    stop_event: str = "Stop"
    refusal: str = "block"
    timeout_units_a_second: int = 1
    allows_comments: bool = False
    last_step: str = "Start a new session for it to take effect."

    def users_settings(self) -> Path:
        folder = os.environ.get(self.variable)
        return Path(folder).expanduser() / self.moved_settings if folder else Path.home() / self.settings


AGENTS: dict[AgentName, HookedAgent] = {
    "codex": HookedAgent(
        "codex",
        "Codex",
        ".codex/hooks.json",
        "CODEX_HOME",
        "hooks.json",
        last_step="Codex skips a hook until you trust it. Start Codex, type /hooks, and trust both entries.",
    ),
    "gemini": HookedAgent(
        "gemini",
        "Gemini CLI",
        ".gemini/settings.json",
        "GEMINI_CLI_HOME",
        ".gemini/settings.json",
        prompt_event="BeforeAgent",
        stop_event="AfterAgent",
        refusal="deny",
        timeout_units_a_second=1000,
        allows_comments=True,
    ),
    "claude": HookedAgent("claude", "Claude Code", ".claude/settings.json", "CLAUDE_CONFIG_DIR", "settings.json"),
}
