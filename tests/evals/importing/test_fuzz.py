"""A damaged log of any format is exported, or skipped with a reason."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.evals.importing.export import Export
from support.fuzzing import damaged_json
from support.logs import diff_of

PATCH = diff_of("a\n", "b\n", "cart.py")
CALL = {"id": "c1", "function": {"name": "bash", "arguments": '{"command": "cat cart.py"}'}}
TURN = {"role": "assistant", "content": [{"text": "I look."}], "tool_calls": [CALL]}
CHAT = [{"role": "user", "content": "It is wrong."}, TURN, {"role": "tool", "tool_call_id": "c1", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "bash"}}]
CITED = {"citations": [{"source": "o1", "quote": "a", "region": [0, 0, 1, 1], "verdict": "valid"}], "edits": True}
RESPONSE = {"tool_call_id": "c1", "model_response": {"choices": [{"message": TURN}]}}
OLD_EVENTS = [
    {"id": 0, "source": "agent", "action": "system", "args": {"content": "Work.", "tools": TOOLS}},
    {"id": 1, "source": "agent", "action": "run", "args": {}, "tool_call_metadata": RESPONSE},
    {"id": 2, "source": "agent", "observation": "run", "content": "a", "tool_call_metadata": {"tool_call_id": "c1"}},
]
SDK_CALL = {"id": "2", "source": "agent", "tool_name": "bash", "tool_call_id": "c1"}
OWN = Path(__file__).parents[2] / "store/trajectory-v1.jsonl"

# Each is the lines of a JSON Lines file.
LOGS = {
    "own": [json.loads(line) for line in OWN.read_text().splitlines()],
    "chat": [{"instance_id": "acme__shop-1", "messages": CHAT, "tools": TOOLS, "patch": PATCH, "resolved": True}],
    "mini": [
        {
            "trajectory_format": "mini-swe-agent-1.1",
            "messages": CHAT,
            "info": {"exit_status": "Submitted", "submission": PATCH, "config": {"model": {"model_name": "m"}}},
        }
    ],
    "swe-agent": [
        {
            "trajectory": [],
            "history": [CHAT[0], {"role": "assistant", "content": "x", "thought": "x", "action": "cat cart.py"}],
            "info": {"submission": PATCH},
            "replay_config": {"agent": {"model": {"name": "m"}}, "env": {"repo": {"base_commit": "abcdef0"}}},
        }
    ],
    "openhands-events": OLD_EVENTS,
    "openhands-row": [{"history": OLD_EVENTS, "test_result": {"git_patch": PATCH}, "instance": {"repo": "acme/shop"}}],
    "openhands-sdk": [
        {"id": "1", "source": "user", "kind": "MessageEvent", "llm_message": {"content": [{"text": "Wrong."}]}},
        {**SDK_CALL, "kind": "ActionEvent", "tool_call": CALL, "llm_response_id": "r1", "thought": []},
        {**SDK_CALL, "kind": "ObservationEvent", "observation": {"content": [{"text": "a"}]}},
    ],
    "atif": [
        {
            "schema_version": "ATIF-v1.6",
            "agent": {"model_name": "m", "tool_definitions": TOOLS},
            "steps": [
                {
                    "source": "agent",
                    "message": "I look.",
                    "tool_calls": [{"function_name": "bash", "tool_call_id": "c1", "arguments": {}, "extra": CITED}],
                    "observation": {"results": [{"source_call_id": "c1", "content": "cart.py"}]},
                }
            ],
            "extra": {"patch": PATCH, "reward": 1, "instance_id": "acme__shop-1", "repo": "acme/shop"},
        }
    ],
}


def exported(rows):
    """The number of runs written, and the reasons for what was skipped."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
        Export([str(log)]).to_atif(Path(folder, "atif"))
        (job := Export([str(log)])).to_chat_rows(out := Path(folder, "rows.jsonl"))
        written = list(map(json.loads, out.read_text().splitlines())) if out.exists() else []
    assert all(isinstance(row["tools"], list) for row in written)
    return len(written), [skipped.reason for skipped in job.skipped]


@pytest.mark.parametrize("name", LOGS)
def test_the_undamaged_log_is_read(name):
    assert exported(LOGS[name]) == (1, [])


@pytest.mark.parametrize("name", LOGS)
@settings(max_examples=80)
@given(data=st.data())
def test_a_damaged_log_is_read_or_explained(name, data):
    runs, reasons = exported(data.draw(damaged_json(LOGS[name])))
    assert (runs or reasons) and all(reasons)
