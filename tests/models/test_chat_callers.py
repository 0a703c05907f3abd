"""Everything that asks a chat model goes through one interface, and so honours the same settings."""

import asyncio
import hashlib
import subprocess
import sys

import pytest

from ctxagent.common.errors import ModelError
from ctxagent.common.events import ignore
from ctxagent.common.home import state_dir
from ctxagent.evals.tasks.making.issue_writer import open_issue_writer
from ctxagent.models.chat import ChatOptions, ChatRequest, ChatTool, UserMessage
from ctxagent.models.connect import open_chat
from ctxagent.models.errors import ImagesRejected, Rejected, ToolsRejected, UnknownModel, Unreachable, WindowExceeded
from ctxagent.store import load_config
from ctxagent.store.pair import Pair
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Image
from ctxagent.training.pairs.cached_chat import open_cached_chat
from ctxagent.training.pairs.verifier import judge
from support.actions import ISSUE, WHOLE_FIX
from support.servers import Http, JsonServer, ModelServer, failure

KEY = "key-" + "0123456789"
SAID = "The total is wrong whenever the cart holds two items."
PAIR = Pair(query="What is x?", answer="1", supporting="x = 1", near_miss="x = 2")


async def verify(config):
    async with open_cached_chat(config, ignore) as chat:
        return (await judge(PAIR, chat)).reason


async def write_issue(config):
    task = Task.model_construct(instance_id="a", problem_statement="A test fails.", patch="")
    async with open_issue_writer(config, ignore) as writer:
        return (await writer.rewritten(task)).problem_statement


def settings(server, **model):
    return load_config(overrides={"model": {"base_url": server.root, "name": "m", "api_key": KEY, **model}}).model


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path))


@pytest.mark.parametrize("caller", [verify, write_issue])
def test_a_caller_speaks_anthropics_api_with_the_users_settings_and_retries(caller):
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": f"{SAID} {KEY}\nVERDICT: valid"}]
    answers = iter([failure(529, "Overloaded"), {"content": blocks}])

    with JsonServer(lambda request: next(answers) if request.body else {"data": []}) as server:
        config = settings(server, api="anthropic", max_reply_tokens=300, temperature=0.5, extra={"top_k": 5})
        text = asyncio.run(caller(config))
    assert text.startswith(SAID) and KEY not in text
    assert [request.path for request in server.requests] == ["/v1/models", "/v1/messages", "/v1/messages"]
    assert all(r.headers["x-api-key"] == KEY and "authorization" not in r.headers for r in server.requests)
    body = server.requests[-1].body
    assert (body["max_tokens"], body["temperature"], body["top_k"]) == (300, 0.5, 5)


def test_a_verdict_is_stored_under_the_digest_of_its_request_and_not_asked_again():
    with ModelServer([f"{SAID}\nVERDICT: valid"]) as server:
        config = settings(server, temperature=0.5, seed=1, extra={"top_k": 5})
        assert [asyncio.run(verify(config)) for _ in range(2)] == [SAID, SAID]
    (sent,) = server.completions
    # The order of the fields is part of the name, so answers that users have paid for depend on it.
    stored = {"model": "m", "messages": sent["messages"], "temperature": 0.5, "seed": 1, "top_k": 5}
    assert [path.name for path in state_dir("verdicts").iterdir()] == [
        hashlib.sha256(ascii(stored).encode()).hexdigest()
    ]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (failure(400, "This model's maximum context length is 10 tokens."), WindowExceeded),
        (failure(400, "m is not a multimodal model"), ImagesRejected),
        (failure(400, "m does not support tools"), ToolsRejected),
        (failure(404, "Not Found"), UnknownModel),
        (failure(400, "No."), Rejected),
        (failure(503, "Busy"), ModelError),
        (Http(200, {"choices": [None]}), ModelError),
    ],
)
def test_each_failure_has_its_type(answer, error):
    image = Image(media_type="image/png", base64="AAAA", width=1, height=1)
    request = ChatRequest([UserMessage(["Look.", image])], ChatOptions(), tools=[ChatTool("bash", "Run.", {})])

    async def ask(config):
        async with open_chat(config, ignore) as chat:
            await chat.complete(request)

    with ModelServer([answer]) as server, pytest.raises(ModelError) as raised:
        asyncio.run(ask(settings(server, retries=0)))
    assert raised.type is error


def test_a_server_that_is_gone_is_unreachable():
    with ModelServer([]) as server:
        config = settings(server, retries=0)
    with pytest.raises(Unreachable):
        asyncio.run(verify(config))


def test_solving_against_an_endpoint_imports_no_torch(repo):
    program = (
        "import sys; from ctxagent.agent import solve; from ctxagent.store import load_config\n"
        "config = load_config(overrides={'model': {'base_url': sys.argv[3]}})\n"
        "print(solve(sys.argv[1], sys.argv[2], config=config).status, {'torch', 'transformers'} & set(sys.modules))"
    )
    with ModelServer(WHOLE_FIX) as server:
        printed = subprocess.check_output([sys.executable, "-c", program, repo, ISSUE, server.url], text=True)
    assert printed == "proven set()\n"
