"""A model's own tool calls in token ids, for each family of chat templates."""

import asyncio
import copy
import functools
import json
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form, tool_form
from ctxagent.agent.policies.tokens import TokenPolicy
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.chat import AssistantMessage
from ctxagent.models.local.model import LocalModel
from ctxagent.models.tokens import Sample
from ctxagent.models.tool_calls import call_body
from ctxagent.store.config import AgentConfig, ModelConfig
from ctxagent.store.trajectory import Reply, Step, ToolCall, Turn
from ctxagent.training.data.sft_examples import IGNORED, to_example
from ctxagent.training.rl.reward import Reward
from ctxagent.training.rl.rollouts import Rollout
from support.actions import WHOLE_FIX
from support.models import GRANITE, TINY_MODEL, assert_token_exact
from support.servers import JsonServer, failure, vllm_routes
from support.stored_runs import verified

FAMILIES = {"granite": "json", "smollm3": "json", "qwen3": "json", "qwen3_5_think": "xml"}
TOOLS = tool_specs(evidence=True)
TAGS = ["<tool_call>", "</tool_call>", "</think>", "<think>", "<|im_end|>", "<|end_of_text|>", "</tool_response>"]
texts = st.lists(st.sampled_from([*TAGS, "</parameter>", "</function>", "\n", '"', "\\", " ", "{", "7", "é", "a"])).map(
    "".join
)
evidence = st.lists(st.fixed_dictionaries({"source": st.just("o1"), "quote": texts}), max_size=2)
calls = st.one_of(
    st.tuples(st.just("bash"), st.fixed_dictionaries({"command": texts}, optional={"timeout": st.integers(1, 99)})),
    st.tuples(
        st.just("edit"),
        st.fixed_dictionaries({"old": texts, "new": texts, "replace_all": st.booleans(), "evidence": evidence}),
    ),
).map(lambda call: ToolCall(id="", name=call[0], arguments=json.dumps(call[1])))


@functools.cache
def tokenizer_of(family):
    """The Qwen templates run on SmolLM3's tokenizer, which has the same control tokens."""
    from transformers import AutoTokenizer

    if family in ("granite", "smollm2"):
        return AutoTokenizer.from_pretrained(GRANITE if family == "granite" else TINY_MODEL)
    if family == "smollm3":
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    tokenizer = copy.copy(tokenizer_of("smollm3"))
    tokenizer.chat_template = (resources.files("trl") / f"chat_templates/{family}.jinja").read_text()
    return tokenizer


class Speaker:
    """An engine that says what it is given, up to a stop token, and keeps its requests."""

    def __init__(self, family, **config):
        self.tokenizer, self.ids, self.requests = tokenizer_of(family), [], []
        self.model = LocalModel(ModelConfig(**config), None, None, self.tokenizer, engine=self)
        self.policy = asyncio.run(TokenPolicy.create(self.model))
        self.native = asyncio.run(self.model.tool_prompts(tool_form.chat_tools(TOOLS)))

    async def sample(self, prompt, sampling, images=()):
        self.requests.append((prompt, sampling))
        end = self.ids.index(sampling.stop) + 1 if sampling.stop in self.ids else len(self.ids)
        said, self.ids = self.ids[:end], self.ids[end:]
        return Sample(said, [-1.0] * len(said))

    def take_step(self, history, ids, reply="done"):
        self.ids = list(ids)
        turn = asyncio.run(self.policy.act(history))
        replies = [Reply(id="o1", call_id=call.id, tool=call.name, text=reply) for call in turn.calls]
        history.add(Step(number=len(history.steps) + 1, turn=turn, replies=replies, note=None if replies else reply))
        return turn


speaker_of = functools.cache(Speaker)


def is_ambiguous_in_xml(call):
    """That form escapes nothing, so a value cannot hold the very tags that follow a value."""
    return "</function></tool_call>" in (squeezed := "".join(call_body(call, "xml").split())) or (
        "</function><tool_call>" in squeezed
    )


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(turns=st.lists(st.tuples(texts, st.lists(calls, max_size=3), texts), min_size=1, max_size=3))
def test_calls_survive_the_round_trip_and_the_ids_sampled_are_the_ids_trained_on(family, turns):
    speaker, history, sampled = speaker_of(family), History("Be brief.", "Fix it.", TOOLS), []
    controls = speaker.tokenizer.added_tokens_decoder
    for thinking, made, reply in turns:
        made = [call for call in made if speaker.native.form == "json" or not is_ambiguous_in_xml(call)]
        said = AssistantMessage("Next.", made, thinking=thinking.replace("</think>", ""))
        ids = asyncio.run(speaker.native.answer(said))
        # No tokenizer would spell it so, which shows that sampled text is never encoded again.
        word = speaker.tokenizer.encode("Next")[0]
        ids = [
            each
            for token in ids
            for each in (speaker.tokenizer.convert_tokens_to_ids([*"Next"]) if token == word else [token])
        ]
        turn = speaker.take_step(history, ids, reply)
        assert (turn.text, [(c.name, c.arguments) for c in turn.calls]) == (
            "Next.",
            [(c.name, c.arguments) for c in made],
        )
        sampled += ids
    rollout = Rollout.from_turns([step.turn.tokens for step in history.steps], Reward(0, {}))
    assert rollout.ids == speaker.requests[-1][0] + ids
    assert [token for token, is_trained in zip(rollout.ids, rollout.loss_mask, strict=True) if is_trained] == sampled

    def control_tokens(reply):
        steps = [
            s.model_copy(update={"replies": [r.model_copy(update={"text": reply}) for r in s.replies]})
            for s in history.steps
        ]
        prompt = speaker.native.conversation(
            "Be brief.", tool_form.conversation(History("", reply, TOOLS, steps=steps))
        )
        return [token for token in asyncio.run(prompt).ids if token in controls]

    assert control_tokens("".join(TAGS)) == control_tokens("plain")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_is_what_the_chat_template_gives(family):
    speaker, history = speaker_of(family), History("Be brief.", "Fix it.", TOOLS)
    made = [ToolCall(id="", name=name, arguments=json.dumps(arguments)) for name, arguments in WHOLE_FIX[:2]]
    ids = asyncio.run(speaker.native.answer(AssistantMessage("Next.", made, thinking="Hm.")))
    speaker.take_step(history, ids, "[o1] done.")
    speaker.take_step(history, ids)
    said = {"role": "assistant", "content": "Next.", "reasoning_content": "Hm."}
    said["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in WHOLE_FIX[:2]]
    if family == "smollm3":  # Its template takes the calls as text.
        said["content"] = speaker.tokenizer.decode(ids[:-1])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fix it."}, said]
    messages += [{"role": "tool", "content": "[o1] done."}] * 2
    tools = [tool.as_function for tool in tool_form.chat_tools(TOOLS)]
    expected = speaker.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert (speaker.native.form, speaker.requests[-1][0]) == (FAMILIES[family], expected)


@pytest.mark.parametrize("family", ["smollm2", "llama3_1", "glm4moe"])
def test_other_templates_keep_the_text_form(family):
    speaker = Speaker(family)
    action = speaker.tokenizer.encode(text_form.format_action(*WHOLE_FIX[0]), add_special_tokens=False)
    assert speaker.take_step(History("", "Fix it.", TOOLS), action).form == "text"
    with pytest.raises(InputError, match="actions=text"):
        Speaker(family, actions="tools")


@pytest.mark.parametrize("actions", ["tools", "text"])
@pytest.mark.parametrize("ending", ["", "<tool_call>\n<function=bash>\n<parameter=command>\nrm -r /tmp/"])
def test_a_call_in_unclosed_thinking_or_cut_short_is_not_carried_out(actions, ending):
    speaker = Speaker("qwen3_5_think", actions=actions)
    considered = text_form.format_action("bash", {"command": "ls"}) + "<function=view></function>"
    ids = speaker.tokenizer.encode(considered + (ending and f"</think>{ending}"))
    assert speaker.take_step(History("", "Fix it.", TOOLS), ids).calls == []


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])
def test_the_text_forms_grammar_binds_only_what_follows_the_thinking(family):
    speaker = Speaker(family, actions="text", max_reply_tokens=100)
    thinking = f"Maybe {text_form.format_action('bash', {'command': 'rm x'})}."
    said = AssistantMessage(text_form.format_action(*WHOLE_FIX[0]), thinking=thinking)
    ids = asyncio.run(asyncio.run(speaker.model.prompts()).answer(said))
    turn = speaker.take_step(History("", "Fix it.", TOOLS), ids)
    (prompt, free), (so_far, bound) = speaker.requests
    assert (free.pattern, speaker.tokenizer.decode(so_far[-1]), "<action>" in bound.pattern) == (None, "</think>", True)
    assert ([call.name for call in turn.calls], turn.tokens.sampled, bound.limit) == (
        ["view"],
        ids,
        100 + len(prompt) - len(so_far),
    )
    assert (turn.usage.prompt_tokens, turn.usage.completion_tokens) == (len(prompt), len(ids))


@pytest.mark.parametrize("actions", ["tools", "text"])
@pytest.mark.parametrize("family", ["granite", "qwen3", "qwen3_5_think"])
def test_a_run_on_vllm_verifies_and_is_imitated_token_for_token(run, family, actions):
    speaker, script = Speaker(family, actions=actions), iter(WHOLE_FIX)
    builder, tokenizer, waiting = asyncio.run(speaker.model.prompts()), speaker.tokenizer, []

    def answer(request):
        if "image_url" in json.dumps(request.body):
            return failure(400, "m is not a multimodal model")
        if reply := vllm_routes(request, tokenizer, 20_000):
            return reply
        if not waiting:
            name, arguments = next(script)
            call, thinking = ToolCall(id="", name=name, arguments=json.dumps(arguments)), "I could write <action>{}."
            said = (tool_form if actions == "tools" else text_form).said(Turn(text="Next.", calls=[call]))
            said = said._replace(thinking=thinking)
            waiting.extend(asyncio.run((speaker.native if actions == "tools" else builder).answer(said)))
        (stop,) = request.body.get("stop_token_ids", [tokenizer.eos_token_id])
        ids = [waiting.pop(0) for _ in range(waiting.index(stop) + 1)]
        choice = {"text": tokenizer.decode(ids[:-1]), "token_ids": ids, "logprobs": {"token_logprobs": [-1] * len(ids)}}
        return {"choices": [choice | {"finish_reason": "stop"}]}

    with JsonServer(answer) as server:
        solved = run(model={"base_url": f"{server.root}/v1", **({"actions": "text"} if actions == "text" else {})})
    assert (solved.result.status, {step.turn.form for step in solved.trajectory.steps}) == ("proven", {actions})
    assert_token_exact(solved.trajectory)
    rollout = Rollout.from_turns([step.turn.tokens for step in solved.trajectory.steps], Reward(0, {}))
    example = asyncio.run(to_example(solved.trajectory, builder, AgentConfig(), 20_000, actions))
    assert (example.ids, [label != IGNORED for label in example.labels]) == (rollout.ids, rollout.loss_mask)
    assert family != "qwen3_5_think" or verified(solved.result.out)


def test_a_small_student_is_taught_the_words_of_a_turn_only_if_they_fit_its_reply(run):
    speaker, trajectory = speaker_of("granite"), run(*WHOLE_FIX).trajectory
    for step, words in zip(trajectory.steps, ["Briefly.", "At length. " * 100], strict=False):
        trajectory.events[trajectory.events.index(step)] = updated(step, turn=updated(step.turn, text=words))
    prompts, agent = asyncio.run(speaker.model.prompts()), AgentConfig(prompt="bare")
    example = asyncio.run(to_example(trajectory, prompts, agent, 20_000, "tools", reply_limit=200))
    taught = speaker.tokenizer.decode([label for label in example.labels if label != IGNORED])
    assert "Briefly." in taught and "At length." not in taught and taught.count("<tool_call>") == 4


@pytest.mark.parametrize("actions", ["tools", "text"])
def test_an_example_closes_the_thinking_of_a_teacher_that_had_none(run, actions):
    speaker, trajectory = speaker_of("qwen3_5_think"), run(*WHOLE_FIX).trajectory
    example = asyncio.run(to_example(trajectory, asyncio.run(speaker.model.prompts()), AgentConfig(), 20_000, actions))
    opening, closing = speaker.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    assert example.ids.count(opening) == example.labels.count(closing) == 4
