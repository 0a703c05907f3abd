"""Stored runs, written as records, for pages that need many or odd ones. Nothing here is checked by a gate."""

import asyncio
import json

from ctxagent.agent.verify.verify import Reviewer, verify
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.store import load_config
from ctxagent.store.evaluation import BatchInfo, Outcome
from ctxagent.store.trajectory import (
    Briefing,
    CheckedCitation,
    End,
    HunkEvidence,
    Reply,
    Start,
    Step,
    ToolCall,
    Turn,
    Usage,
)
from ctxagent.store.trajectory_file import TrajectoryWriter

PATCH = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x = a - b\n+x = a + b\n"


def store_run(folder, issue="It subtracts.", outputs=("x = a - b",), quote="x = a - b", patch=PATCH, **end):
    """Each output is a `bash` step, and the patch cites the first. With `ended=False` the run was killed."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = TrajectoryWriter(folder / "trajectory.jsonl", [])
    start = {"ctxagent": "0.1.0", "started_at": "2026-01-02T03:04:05+00:00", "repo": "/r/calc", "commit": None}
    writer.append(Start(**start, tree="t", issue=issue))
    prompts = {"system_prompt": "Fix it.", "task_prompt": issue, "config": {}}
    writer.append(Briefing(model="m", policy="chat", sandbox="bubblewrap", evidence="enforce", **prompts))
    for number, output in enumerate(outputs, 1):
        call = ToolCall(id="c", name="bash", arguments=json.dumps({"command": f"look {output[:30]}"}))
        text = f"[o{number}] exit code 0\n{output}"
        reply = Reply(id=f"o{number}", call_id="c", tool="bash", text=text, output=(text.index("exit"), len(text)))
        writer.append(Step(number=number, turn=Turn(calls=[call]), replies=[reply]))
    if end.pop("ended", True):
        cited = [CheckedCitation(source="o1", quote=quote, verdict="valid")]
        evidence = [HunkEvidence(path="a.py", line=1, reply="o1", citations=cited)]
        fields = {"status": "unproven", "stop_reason": "submitted", "refusals": [], "evidence": evidence} | end
        writer.append(End(**fields, steps=len(outputs), usage=Usage(), seconds=1))
        (folder / "patch.diff").write_bytes(patch if isinstance(patch, bytes) else patch.encode())
    return folder


def store_batch(folder, tasks):
    """Every third task is resolved, and every fifth had a refusal."""
    folder.mkdir(parents=True)
    batch = BatchFolder(folder)
    batch.begin(BatchInfo(model="m", harness="ctxagent", settings={}))
    for number in range(tasks):
        name, refusals = f"task-{number:03}", ["stale"] * (number % 5 == 0)
        store_run(
            batch.attempt(name, 1), f"Issue number {number}.", ["x = a - b"] * (1 + number % 4), refusals=refusals
        )
        batch.save(Outcome(instance_id=name, status="unresolved" if number % 3 else "resolved"))
    return folder


def verified(folder):
    """Whether `verify` accepts the run."""
    return asyncio.run(verify(folder, Reviewer(config=load_config()))).status == "verified"
