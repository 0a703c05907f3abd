"""Limits hold and keys stay home, whatever the server does."""

import asyncio
import contextlib
import gzip
import itertools
import socket
import threading
import time

import pytest

from ctxagent.agent.issues import github
from ctxagent.common.errors import ModelError
from ctxagent.common.events import ignore
from ctxagent.models.connect import CHAT_BACKENDS
from ctxagent.models.endpoint import MAX_REPLY_BYTES, Endpoint
from ctxagent.models.listing import ServedModel
from ctxagent.models.openai_chat import OpenAIChat
from ctxagent.models.usage import IMAGE_TOKENS, priced, token_usage
from ctxagent.store import InputError, load_config
from ctxagent.store.config import ModelConfig, Prices
from support.servers import Http, JsonServer, failure

CANARY = "canary-0123456789"
OK = b"HTTP/1.1 200 OK\r\n"
UNUSED_ENDPOINT = Endpoint(ModelConfig(base_url="http://127.0.0.1"), ignore)
UNUSABLE = [0, -5, None, "12", True, float("nan"), float("inf"), 10**400, [1], {}]


@contextlib.contextmanager
def raw_server(chunks, pause=0):
    """Answer one request with these bytes."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            for chunk in chunks:
                connection.sendall(chunk)
                time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def without_end(start, chunk):
    return itertools.chain([start], itertools.repeat(chunk))


def usage_read_by(backend, answer, body):
    return backend(UNUSED_ENDPOINT, ServedModel("m")).read(answer, body).usage


def ask(url, file=None, **model):
    async def request():
        config = load_config(file, {"model": {"base_url": url, "retries": 0, **model}})
        async with Endpoint(config.model, ignore) as endpoint:
            return await endpoint.request("models")

    return asyncio.run(request())


@pytest.mark.parametrize("start", [OK + b"\r\n", OK + b"X-Slow: "], ids=["body", "header"])
def test_a_reply_that_drips_ends_at_the_time_out(start):
    with raw_server(without_end(start, b"a"), pause=0.05) as url, pytest.raises(ModelError, match="request_timeout"):
        ask(url, request_timeout=0.3)


def test_a_reply_from_github_that_drips_ends_too(monkeypatch):
    monkeypatch.setattr(github, "_SECONDS_FOR_A_REPLY", 0.3)
    monkeypatch.setenv("GITHUB_TOKEN", CANARY)
    with raw_server(without_end(OK + b"\r\n", b" "), pause=0.05) as url:
        monkeypatch.setenv("GITHUB_API_URL", url)
        with pytest.raises(InputError, match="ReadTimeout"):
            github.GitHubRepo("acme/calc").default_branch()


@pytest.mark.parametrize("compressed", [False, True])
def test_a_huge_reply_is_cut_off(compressed):
    chunks = without_end(OK + b"\r\n", b" " * (1 << 20))
    if compressed:
        chunks = [OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(bytes(MAX_REPLY_BYTES + 1), 1)]
    with raw_server(chunks) as url, pytest.raises(ModelError, match="over 64 MB"):
        ask(url)


def test_a_compressed_reply_is_read():
    with raw_server([OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(b'{"data": 1}')]) as url:
        assert ask(url) == {"data": 1}


def test_a_retry_after_does_not_outlast_max_time(run):
    busy = failure(429, "busy", Retry_After=500)
    assert run(busy, agent={"max_time": 1}).result.stop_reason == "time"
    assert "--max-time" in run(server={"models": busy}, agent={"max_time": 1}).result.error


@pytest.mark.parametrize("value", UNUSABLE, ids=lambda value: repr(value)[:8])
def test_unusable_counts_and_costs_are_estimated_on_every_route(value):
    text, prices = "word " * 100, Prices(input=1e6, output=1e6, cached_input=0)
    names = ("prompt_tokens", "completion_tokens", "total_tokens", "input_tokens", "output_tokens", "cost")
    for usage in (value, dict.fromkeys(names, value) | {"prompt_tokens_details": {"cached_tokens": 10**6}}):
        answer = {
            "choices": [{"message": {"content": text}}],
            "content": [{"type": "text", "text": "word " * 99}],  # Its type is one more word.
            "output": [{"type": "message", "content": [{"type": "refusal", "text": "word " * 96}]}],
            "usage": usage,
        }
        request = {"messages": [{"content": text * 2}]}
        read = [usage_read_by(backend, answer, request) for backend in CHAT_BACKENDS.values()]
        for each in [*read, token_usage(answer, [1] * 200, [1] * 100)]:
            assert (each.prompt_tokens, each.completion_tokens, priced(each, prices).cost) == (200, 100, 300)


def test_an_image_is_not_estimated_by_its_base64():
    request = {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "9" * 100_000}}]}]}
    assert usage_read_by(OpenAIChat, {"choices": [{"message": {}}]}, request).prompt_tokens == IMAGE_TOKENS


@pytest.mark.parametrize(("limit", "reason"), [({"max_cost": 0.001}, "cost"), ({"max_tokens": 200}, "tokens")])
def test_limits_hold_without_usage(run, limit, reason):
    reply = Http(200, {"choices": [{"message": {"content": "Thinking."}}]})
    result = run(*[reply] * 3, model={"prices": {"input": 10, "output": 10}}, agent=limit).result
    assert (result.stop_reason, result.steps) == (reason, 1)


def test_a_401_says_why_a_key_was_held_back(tmp_path):
    (file := tmp_path / "config.toml").write_text(f'[model]\nbase_url = "https://a.example"\napi_key = "{CANARY}"')
    explained = r"it was given for https://a\.example.*CTXAGENT_MODEL_API_KEY"
    with JsonServer(lambda _: failure(401, "no key")) as server, pytest.raises(ModelError, match=explained):
        ask(server.root, file)
    assert CANARY not in repr(server.requests)


def test_a_redirect_is_not_followed():
    with JsonServer(lambda _: {"data": []}) as other:
        moved = Http(307, "", {"Location": f"{other.root}/v1/models"})
        with JsonServer(lambda _: moved) as server, pytest.raises(ModelError, match="redirects to"):
            ask(server.root, api_key=CANARY)
    assert not other.requests


@pytest.mark.parametrize("value", [CANARY, "tiny"])
def test_a_query_is_sent_and_never_printed(value):
    with JsonServer(lambda request: failure(400, f"Cannot GET {request.path}")) as server:
        with pytest.raises(ModelError) as refused:
            ask(f"{server.root}/v1?key={value}")
        with pytest.raises(InputError) as malformed:
            ask(f"localhost/v1?key={value}")
    assert server.requests[0].path == f"/v1/models?key={value}"
    assert value not in f"{refused.value} {malformed.value}"
