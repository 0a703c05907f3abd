"""Which of vLLM's routes a turn takes. `tests/training/test_live_images.py` runs them on a real server."""

import asyncio
import json

import pytest

from ctxagent.agent.history import History
from ctxagent.agent.policies.choose import open_policy
from ctxagent.agent.policies.text_form import format_action
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common.events import ignore
from ctxagent.store import load_config
from ctxagent.store.trajectory import Reply, Step
from support.servers import JsonServer, failure, prompt_text, vllm_routes
from support.vision_models import byte_tokenizer, shown

TOKENIZER = byte_tokenizer("<image>")
ACTION = format_action("bash", {"command": "ls"})


def vllm(most_images):
    def answer(request):
        body, ids = request.body, TOKENIZER.encode(ACTION + "<|im_end|>")
        if json.dumps(body).count("data:image") > most_images:
            return failure(400, f"At most {most_images} image(s) may be provided in one prompt.")
        if reply := vllm_routes(request, TOKENIZER, 9000):
            return reply
        choice = {"token_ids": ids, "finish_reason": "stop"}
        if request.path == "/v1/completions":
            return {"choices": [choice | {"text": ACTION, "logprobs": {"token_logprobs": [-1] * len(ids)}}]}
        text = prompt_text(body, TOKENIZER)
        choice |= {"message": {"content": ACTION}, "logprobs": {"content": [{"logprob": -1}] * len(ids)}}
        return {"choices": [choice], "prompt_token_ids": TOKENIZER.encode(text)}

    return JsonServer(answer)


def episode(server, images, **model):
    """The route and the prompt of each turn. Each reply has one of `images`, and spells an image token."""
    history, sequence, prompts = History("Be brief.", "Fix it.", tool_specs(evidence=True), examples=False), [], []

    async def act():
        config = load_config(overrides={"model": {"base_url": f"{server.root}/v1", **model}})
        async with open_policy(config, ignore) as policy:
            for number, image in enumerate([*images, None], 1):
                reply = Reply(id=f"o{number}", call_id="", tool="view", text=f"[o{number}] <image>", image=image)
                history.add(Step(number=number, turn=await policy.act(history), replies=[reply]))
            return policy.sees_images

    sees_images = asyncio.run(act())
    for turn in (step.turn for step in history.steps):
        assert turn.calls[0].name == "bash"
        prompts.append(sequence[: turn.tokens.offset] + turn.tokens.context)
        sequence = prompts[-1] + turn.tokens.sampled
    routes = [request.path.split("/")[2] for request in server.requests if request.path.endswith("completions")]
    return sees_images, routes, prompts, history


def test_a_vision_model_gets_images_by_the_chat_route_and_spelt_ones_stay_text():
    with vllm(9) as server:
        sees_images, routes, prompts, history = episode(server, [None, shown(1), shown(2)])
    assert sees_images and routes == ["completions", "completions", "chat", "chat"]
    assert [prompt.count(TOKENIZER.convert_tokens_to_ids("<image>")) for prompt in prompts] == [0, 0, 1, 2]
    chats = [request.body for request in server.requests if request.path == "/v1/chat/completions"]
    assert "region" in chats[-1]["structured_outputs"]["regex"]
    assert history.steps[3].turn.tokens.offset > len(prompts[2])


@pytest.mark.parametrize(
    ("most_images", "model", "routes"),
    [
        (0, {}, ["completions"] * 3),
        (9, {"api": "vllm"}, ["completions"] * 3),
        (1, {}, ["completions", "chat", "chat", "completions"]),
    ],
)
def test_otherwise_the_model_is_told_that_they_were_left_out(most_images, model, routes):
    with vllm(most_images) as server:
        sees_images, taken, prompts, _ = episode(server, [shown(1), shown(2)], **model)
    assert not sees_images and taken == routes
    assert TOKENIZER.decode(prompts[-1]).count("was left out") == 2
