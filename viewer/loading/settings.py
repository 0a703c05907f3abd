"""Settings under their dotted names, as `--set` takes them."""

import json
from collections.abc import Iterator
from typing import Any

from ctxagent.common.digests import digest
from ctxagent.store.config import Config
from ctxagent.store.trajectory_file import Trajectory
from ctxagent.viewer.loading.scope import Scope


def dotted(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


def run_settings(trajectory: Trajectory, scope: Scope) -> dict[str, str]:
    """List all that could set a run apart from another on its task. A record leaves out settings at their defaults."""
    start, briefing = trajectory.start, trajectory.briefing
    if not briefing:
        return {}
    settings = dict(dotted(Config().model_dump(mode="json"))) | dict(dotted(scope.clean_json(briefing.config)))
    settings |= {"agent.evidence": briefing.evidence, "model.name": briefing.model, "sandbox.kind": briefing.sandbox}
    return settings | {
        "round": str(start.revision.number if start.revision else 1),
        "policy": briefing.policy,
        "release": start.ctxagent,
        "commit": (start.commit or "none")[:12],
        "files (digest)": start.tree[:12],
        "issue (digest)": digest(start.issue.encode(errors="replace"), 12),
    }
