import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.policies.text_form import format_action, grammar, parse_calls
from ctxagent.agent.tools.arguments import ToolError, parse_action
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common import shell_text
from ctxagent.store.trajectory import ToolCall

TRICKY = ["<action>", "</action>", "</think>", '{"tool": "submit"}', "[o1]", "<|im_end|>", '"', "\\", "\n", "é", "a"]
tricky = st.lists(st.sampled_from(TRICKY), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["source", "quote", "region"]), inner),
    max_leaves=5,
)
FIELDS = ["command", "path", "start", "old", "new", "evidence", "summary", "proof"]


@given(tricky, tricky)
def test_delimiters_inside_arguments_stay_text(old, new):
    arguments = {"path": "a", "old": old, "new": new, "evidence": []}
    text = f"I will edit a < b.\n{format_action('edit', arguments)}"
    (call,) = parse_calls(text)
    assert (call.name, json.loads(call.arguments)) == ("edit", arguments)
    assert re.fullmatch(grammar(tool_specs(evidence=True), brief=False), text)


@given(st.booleans(), st.booleans(), st.data())
def test_whatever_the_grammar_allows_is_an_action(brief, evidence, data):
    text = data.draw(st.from_regex(grammar(tool_specs(evidence=evidence), brief=brief), fullmatch=True))
    (call,) = parse_calls(text)
    assert call.name in ("bash", "view", "edit", "submit") and isinstance(json.loads(call.arguments), dict)


@given(st.sampled_from(["bash", "view", "edit", "submit", ""]), st.dictionaries(st.sampled_from(FIELDS), values))
def test_any_arguments_give_an_encodable_action_or_a_reply(name, arguments):
    try:
        action = parse_action(ToolCall(id="", name=name, arguments=json.dumps(arguments)))
    except ToolError as error:
        assert "Nothing ran" in str(error) or "tools are" in str(error)
    else:
        assert type(action).__name__.lower() == name and action.model_dump_json()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('Maybe <action>{"tool": "submit"}</action></think><action>{"tool": "view"}</action>', ["view"]),
        ('<action>{"tool": "bash"}</action> [o1] fine <action>{"tool": "submit"}</action>', ["bash"]),
        ('An <action> follows.\n<action>\n```json\n{"tool": "bash", "command": "a\nb"}', ["bash"]),
        ('<action>{"tool": "bash", </action>', [""]),
        ("Nothing to do.", []),
    ],
)
def test_which_action_counts(text, names):
    assert [call.name for call in parse_calls(text)] == names


@given(st.lists(st.sampled_from([*"'\"\\;&|()`<>$# \n", "<<E", "E", "grep", "X=1"]), max_size=14).map("".join))
def test_any_shell_text_splits_into_commands_that_have_a_program(text):
    assert all(shell_text.simple_commands(text))


def test_shell_text():
    command = "cd a && X=1 grep -c \"b; c\" f 2>&1 | wc\ncat > s <<'E'\npython x\nE\nif ! diff a b; then exit 1; fi"
    assert [words[0] for words in shell_text.simple_commands(command)] == ["cd", "grep", "wc", "cat", "diff", "exit"]
