"""HTTP servers on loopback that answer from a script."""

import copy
import itertools
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.actions import submit


@dataclass
class Http:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def failure(status, message, **headers):
    return Http(status, {"error": {"message": message}}, headers)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict | None
    method: str


class JsonServer:
    """`answer(request)` returns an `Http`, or the body of a 200."""

    def __init__(self, answer, port=0):
        self.requests = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.path, headers, json.loads(data) if data else None, self.command)
                outer.requests.append(request)
                reply = answer(request)
                reply = reply if isinstance(reply, Http) else Http(200, reply)
                body = reply.body.encode() if isinstance(reply.body, str) else json.dumps(reply.body).encode()
                self.send_response(reply.status)
                for name, value in {"Content-Length": len(body), **reply.headers}.items():
                    self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_DELETE = do_POST

            def log_message(self, *_):
                pass

        ThreadingHTTPServer.request_queue_size = 512
        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class ModelServer(JsonServer):
    """Each item of the script answers one completion. It is a call, a list of calls, text, a whole message,
    an `Http`, or a function from the request's body to one of those. After the script the model submits."""

    def __init__(self, script, *, models=({"id": "scripted"},), usage=None, port=0):
        self._script = iter(script)
        self._models = models
        self._usage = usage or {"prompt_tokens": 100, "completion_tokens": 10}
        super().__init__(self._answer, port)
        self.url = f"{self.root}/v1"

    @property
    def completions(self):
        return [request.body for request in self.requests if request.path == "/v1/chat/completions"]

    def _answer(self, request):
        if request.path == "/v1/models":
            return self._models if isinstance(self._models, Http) else {"data": list(self._models)}
        if request.path == "/health":
            return {}
        if request.path != "/v1/chat/completions":
            return failure(404, "Not Found")
        item = next(self._script, submit())
        item = item(request.body) if callable(item) else item
        if isinstance(item, Http):
            return item
        return {"choices": [{"message": self._message(item), "finish_reason": "stop"}], "usage": self._usage}

    def _message(self, item):
        if isinstance(item, dict):
            return item
        if isinstance(item, str):
            return {"role": "assistant", "content": item}
        calls = [
            {
                "id": f"call-{len(self.requests)}-{index}",
                "type": "function",
                "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
            }
            for index, (name, given) in enumerate(item if isinstance(item, list) else [item])
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}


def by_turn(script, delay=0):
    """A script for many episodes at once: each request gets the item for its own turn."""

    def answer(request):
        time.sleep(delay)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        return script[turn] if turn < len(script) else submit()

    return itertools.repeat(answer)


def prompt_text(body, tokenizer):
    if "prompt" in body:
        return body["prompt"]
    messages = copy.deepcopy(body["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"tools": body.get("tools"), **(body.get("chat_template_kwargs") or {})}
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def vllm_routes(request, tokenizer, window=None):
    """What vLLM answers without running its model. None for a completion."""
    if request.path == "/v1/models":
        return {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": window}]}
    if request.path == "/detokenize":
        return {"prompt": tokenizer.decode(request.body["tokens"])}
    if request.path == "/tokenize":
        text = prompt_text(request.body, tokenizer)
        return {"tokens": tokenizer.encode(text), "token_strs": tokenizer.tokenize(text)}
    return None
