"""Exit codes that a log keeps beside a command's output."""

import json
import re

import pytest

from ctxagent.evals.importing.sources import read_runs
from support.logs import REAL, needs_real_runs

FAILED = "out\n[Command finished with exit code 2]"
CALL = {"id": "c", "function": {"name": "bash", "arguments": "{}"}}


def old_events(**extras):
    action = {"id": 1, "source": "agent", "action": "run", "args": {"command": "make"}}
    return [action, {"id": 2, "source": "agent", "observation": "run", "content": "out", "extras": extras}]


def sdk_events(**observation):
    common = {"id": "1", "source": "agent", "tool_call_id": "c", "tool_name": "bash"}
    reply = common | {"kind": "ObservationEvent", "observation": observation}
    return [common | {"kind": "ActionEvent", "tool_call": CALL}, reply]


def chat(**reply):
    turns = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "tool_calls": [CALL]}]
    return {"messages": [*turns, {"role": "tool", "tool_call_id": "c", "content": "out"} | reply]}


def atif(**extra):
    step = {"source": "agent", "tool_calls": [{"function_name": "bash", "tool_call_id": "c"}]}
    step["observation"] = {"results": [{"content": "out", "extra": extra}]}
    return {"schema_version": "ATIF-v1.7", "agent": {}, "steps": [step]}


@pytest.mark.parametrize(
    ("log", "output"),
    [
        (old_events(exit_code=2), FAILED),
        (old_events(metadata={"exit_code": 2}), FAILED),
        (old_events(metadata={"exit_code": 0, "suffix": "\n[exit code 0.]"}), "out\n[exit code 0.]"),
        (old_events(metadata={"exit_code": -1, "suffix": "\n[It timed out.]"}), "out\n[It timed out.]"),
        (sdk_events(content=[{"text": "out"}], exit_code=2), FAILED),
        (sdk_events(output="out", metadata={"exit_code": 2}), FAILED),
        (chat(extra={"returncode": 2}), FAILED),
        (chat(content="<returncode>2</returncode>", extra={"returncode": 2}), "<returncode>2</returncode>"),
        (atif(exit_code=2), FAILED),
    ],
)
def test_the_output_states_the_exit_code_once(log, output, tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(log))
    (run,) = read_runs([str(tmp_path / "log.json")])
    assert [action.output for action in run.actions] == [output]


@needs_real_runs
@pytest.mark.parametrize("name", ["v0_multi_swe_bench_output.jsonl", "sdk_events.jsonl"])
def test_real_openhands_logs_keep_every_exit_code(name):
    file = REAL / "openhands" / name
    logged = re.findall(r'"metadata": ?\{"exit_code": ?(\d+)', file.read_text())
    outputs = [action.output or "" for run in read_runs([str(file)]) for action in run.actions]
    kept = [found[1] for output in outputs if (found := re.search(r"exit code (\d+)\.?\]\Z", output))]
    assert kept == logged != []
