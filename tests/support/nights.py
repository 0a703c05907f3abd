"""A small repository for a night, adapters that need no training, and a server that takes them."""

import itertools
import json
import re
import struct
from datetime import UTC, datetime
from pathlib import Path

from ctxagent.common.events import ignore
from ctxagent.store.night import Night
from ctxagent.store.policy import Lineage
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.context import NightContext
from ctxagent.training.nightly.host import Host
from ctxagent.training.nightly.settings import load_settings
from support.actions import bash, cite, edit
from support.repos import make_repo
from support.servers import Http, ModelServer, failure

# By their names, the last two are held out.
FUNCTIONS = {"add": "a + b", "area": "a * b", "twice": "2 * a + b", "below": "a - b"}


def repo_of(folder, functions):
    files = {}
    for name, body in functions.items():
        check = f"assert {name}(7, 3) == {eval(body, {'a': 7, 'b': 3})}"
        files[f"{name}.py"] = f"def {name}(a, b):\n    return {body}\n"
        files[f"test_{name}.py"] = f"from {name} import {name}\n\n\ndef test_it():\n    {check}\n"
    return make_repo(folder, files)


def write_adapter(folder, value=1.0, base="base"):
    """The files of a LoRA adapter with one weight in each of A and B. `value` is B's."""
    tensors = {
        f"layer.lora_{name}.weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [4 * n, 4 * n + 4]}
        for n, name in enumerate("AB")
    }
    header = json.dumps(tensors).encode()
    folder.mkdir(parents=True, exist_ok=True)
    weights = struct.pack("<Q", len(header)) + header + struct.pack("<2f", 1, value)
    (folder / "adapter_model.safetensors").write_bytes(weights)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base, "r": 8}))
    return folder


def value_of(folder):
    return struct.unpack("<f", Path(folder, "adapter_model.safetensors").read_bytes()[-4:])[0]


def store(folder, kind="trained", base="base", **fields):
    root = None if kind == "start" else "v0"
    return Registry().add(folder, Lineage(kind=kind, created_at=datetime.now(UTC), base=base, root=root, **fields)).id


def damage(*paths):
    for path in paths:
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:-3])


class AdapterServer(ModelServer):
    """vLLM's adapter routes, in its own words. `adapters` holds each one's folder; clear it for a restart."""

    def __init__(self, script=(), port=0):
        self.adapters, self.refuses = {}, False
        super().__init__(script, port=port)

    def _answer(self, request):
        name = (request.body or {}).get("lora_name")
        if request.path == "/v1/models":
            cards = [{"id": name, "root": path, "parent": "base"} for name, path in list(self.adapters.items())]
            return {"data": [{"id": "base", "root": "base", "owned_by": "vllm"}, *cards]}
        if request.path == "/v1/load_lora_adapter":
            if self.refuses or name in self.adapters:
                return failure(400, "LoRA rank is too large" if self.refuses else f"'{name}' has already been loaded")
            self.adapters[name] = request.body["lora_path"]
            return Http(200, "Success")
        if request.path == "/v1/unload_lora_adapter":
            return Http(200, "Success") if self.adapters.pop(name, None) else failure(404, f"'{name}' cannot be found.")
        if (model := (request.body or {}).get("model")) not in (None, "base", *self.adapters):
            return failure(404, f"The model `{model}` does not exist.")
        return {"choices": [{"text": "x"}]} if request.path == "/v1/completions" else super()._answer(request)


def fixing_server(base_fixes=False):
    """A server on which a policy fixes every bug in `FUNCTIONS` if its adapter's weight is positive, and else none."""

    def answer(request):
        if request.get("logprobs"):
            top = [{"token": "A", "logprob": -0.1}, {"token": "B", "logprob": -2}]
            return Http(200, {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]})
        model, messages = request["model"], request["messages"]
        if len(messages) == 1:  # Asked to word an issue.
            return "It is wrong."
        if len(messages) == 2:
            return bash(f"cat {' '.join(f'{name}.py' for name in FUNCTIONS)}")
        shown = dict(zip(FUNCTIONS, re.findall(r"return .*", messages[3]["content"]), strict=False))
        name = next((name for name, line in shown.items() if line != f"return {FUNCTIONS[name]}"), None)
        fixes = base_fixes if model == "base" else value_of(server.adapters[model]) > 0
        if len(messages) > 4 or not name or not fixes:
            return bash("true")
        return edit(f"{name}.py", shown[name], f"return {FUNCTIONS[name]}", cite("o1", shown[name]))

    def in_its_form(request):
        action = answer(request)
        if isinstance(action, tuple) and not request.get("tools"):
            return f"<action>{json.dumps({'tool': action[0], **action[1]})}</action>"
        return action

    server = AdapterServer(itertools.repeat(in_its_form))
    return server


def context_of(number, repo, *, parent=None, note=print, **sections):
    """What the stages of a night on `repo` are given, for a test of single stages."""
    nightly = {"repos": [str(repo)], "pair_tokens": 2000, "judge": "judge" in sections}
    settings = load_settings("cpu", None, {"nightly": nightly, **sections})
    night = Night(number=number, started_at=datetime.now(UTC), settings={}, repos=[], start="start", parent=parent)
    return NightContext(settings, night, Host(), None, 0, ignore, note)
