"""Whatever a model writes becomes an action or a reply, and can be stored."""

import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ctxagent.agent.policies.text_form import canonical_action, format_action, parse_calls
from ctxagent.agent.tools.arguments import ToolError, parse_action
from ctxagent.agent.tools.text_files import replace
from ctxagent.common.text import redacted_json
from ctxagent.store.trajectory import ToolCall, Turn
from support.actions import BUG, bash, fix, submit, view
from support.fuzzing import damaged_json, damaged_text

ACTIONS = [bash("ls", BUG), view("calc.py", 1, 9), fix([*BUG, {"source": "o2", "region": [0, 0, 5, 5]}]), submit()]
PIECES = [*'"\\{}[],:\n\0', "\\ud800", "\\u0000", "<action>", "</think>", "NaN", "9" * 5000, "[" * 100_000]


def read(call):
    try:
        action = parse_action(call)
    except ToolError as error:
        assert any(words in str(error) for words in ("othing ran", "tools are"))
    else:
        assert type(action).__name__.lower() == call.name and action.model_dump_json()
    assert canonical_action(call).startswith("<action>")
    assert Turn.model_validate(json.loads(redacted_json(Turn(calls=[call]).model_dump(), []))).calls == [call]


@settings(max_examples=400)
@given(st.sampled_from(ACTIONS).flatmap(lambda action: damaged_text(format_action(*action), PIECES)))
def test_damaged_text(text):
    for call in parse_calls(text):
        read(call)


@settings(max_examples=400)
@given(st.sampled_from(ACTIONS).flatmap(lambda action: st.tuples(st.just(action[0]), damaged_json(action[1]))))
@example(("bash", {"command": "ls", "evidence": "[" * 100_000}))
def test_damaged_arguments(action):
    read(ToolCall(id="", name=action[0], arguments=json.dumps(action[1])))


contents = st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r\n", b"\r", b"\xe9", "é".encode()]), max_size=8)
words = st.lists(st.sampled_from(["a", "b", "\n", "\r\n", "\r", "é", "€", ".*"]), max_size=3).map("".join)


@settings(max_examples=400)
@given(contents.map(b"".join), words.filter(bool), words)
def test_an_edit_changes_the_file_at_one_place_or_says_why_not(data, old, new):
    try:
        edited, old_lines, *_ = replace(data, old, new)
    except ToolError as error:
        assert any(words in str(error) for words in ("`old`", "cannot hold"))
    else:
        before, after = data.split(b"\n"), edited.split(b"\n")
        assert edited != data and before[: old_lines.start] == after[: old_lines.start]
        assert edited.endswith(b"\n".join(before[old_lines.stop :]))
