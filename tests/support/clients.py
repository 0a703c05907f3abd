"""The real Codex, Gemini CLI and Claude Code, each with a scripted server as its model.

A client runs with an empty environment and a home folder of its own, in a network namespace that has only loopback.
The server has to be in that namespace too, so `converse` starts this file there as a script.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.repos import write_files
from support.servers import Http, JsonServer, failure

PACKAGES = {"codex": "@openai/codex", "gemini": "@google/gemini-cli", "claude": "@anthropic-ai/claude-code"}


@dataclass
class Conversation:
    """`requests` are the bodies that the model was sent, and `output` is all that the client printed."""

    exit_code: int
    output: str
    requests: list


def converse(client, programs, home, repo, prompt, script):
    """Give the client one prompt. Each item of `script` is a turn of the model.

    A turn is a text, `["shell", command]`, `["read", path]`, `["edit", path, old, new]` or `["write", path, text]`.
    """
    job = json.dumps([client, str(programs), str(home), str(repo), prompt, script])
    inside = 'ip link set lo up && exec "$@"'
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", inside, "sh", sys.executable, "-m", __name__]
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, input=job, env=env | {"HOME": str(home)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Conversation(*json.loads(done.stdout))


def _events(events):
    text = "".join((f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events)
    return Http(200, text, {"Content-Type": "text/event-stream"})


class Codex:
    route = "/v1/responses"

    def start(self, home, url, prompt):
        config = f"""
            model = "gpt-5.5"
            model_provider = "scripted"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ apps = false, plugins = false, daemon_updates = false, in_app_updates = false }}
            model_providers.scripted = {{ name = "scripted", base_url = "{url}/v1", wire_api = "responses" }}
        """
        write_files(home, {".codex/config.toml": config})
        # A person would trust the hook once, under /hooks. The flag is Codex's way for automation.
        return ["exec", "--sandbox=danger-full-access", "--dangerously-bypass-hook-trust", prompt], {}

    def reply(self, turn, number, repo):
        match turn:
            case ["shell", command]:
                item = {"type": "function_call", "name": "exec_command", "arguments": json.dumps({"cmd": command})}
            case ["read", path]:
                return self.reply(["shell", f"cat {path}"], number, repo)
            case ["edit", path, old, new]:
                item = self._patch(f"*** Update File: {path}\n@@\n{self._marked('-', old)}{self._marked('+', new)}")
            case ["write", path, text]:
                item = self._patch(f"*** Add File: {path}\n{self._marked('+', text)}")
            case _:
                item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn}]}
        item |= {} if item["type"] == "message" else {"call_id": f"call_{number}"}
        response = {"id": f"resp_{number}", "usage": {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}}
        return _events(
            [
                {"type": "response.created", "response": response},
                {"type": "response.output_item.done", "item": item},
                {"type": "response.completed", "response": response},
            ]
        )

    def _marked(self, mark, text):
        return "".join(f"{mark}{line}\n" for line in text.splitlines())

    def _patch(self, body):
        return {"type": "custom_tool_call", "name": "apply_patch", "input": f"*** Begin Patch\n{body}*** End Patch\n"}


class Gemini:
    route = ":streamGenerateContent"

    def start(self, home, url, prompt):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        file = home / ".gemini/settings.json"
        write_files(home, {file: json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings)})
        env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "none", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
        return ["--model=gemini-2.5-pro", "--approval-mode=yolo", "--prompt", prompt], env

    def reply(self, turn, number, repo):
        match turn:
            case ["shell", command]:
                call = {"name": "run_shell_command", "args": {"command": command}}
            case ["read", path]:
                call = {"name": "read_file", "args": {"file_path": path}}
            case ["edit", path, old, new]:
                given = {"file_path": path, "instruction": "Edit it.", "old_string": old, "new_string": new}
                call = {"name": "replace", "args": given}
            case ["write", path, text]:
                call = {"name": "write_file", "args": {"file_path": path, "content": text}}
            case _:
                call = None
        content = {"role": "model", "parts": [{"functionCall": call} if call else {"text": turn}]}
        usage = {"promptTokenCount": 9, "candidatesTokenCount": 1, "totalTokenCount": 10}
        return _events([{"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}])


class Claude:
    route = "/v1/messages"

    def start(self, home, url, prompt):
        off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none", **dict.fromkeys(off, "1")}
        shown = ["--output-format=stream-json", "--verbose"]
        return ["--print", prompt, *shown, "--permission-mode=acceptEdits", "--allowedTools=Bash"], env

    def reply(self, turn, number, repo):
        match turn:
            case ["shell", command]:
                name, given = "Bash", {"command": command}
            case ["read", path]:
                name, given = "Read", {"file_path": f"{repo}/{path}"}
            case ["edit", path, old, new]:
                name, given = "Edit", {"file_path": f"{repo}/{path}", "old_string": old, "new_string": new}
            case ["write", path, text]:
                name, given = "Write", {"file_path": f"{repo}/{path}", "content": text}
            case _:
                name, given = None, None
        if name:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(given)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": turn}
        usage = {"input_tokens": 9, "output_tokens": 1}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
        return _events(
            [
                {"type": "message_start", "message": message | {"usage": usage}},
                {"type": "content_block_start", "index": 0, "content_block": block},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
                {"type": "message_delta", "delta": {"stop_reason": "tool_use" if name else "end_turn"}, "usage": usage},
                {"type": "message_stop"},
            ]
        )


def _main():
    name, programs, home, repo, prompt, script = json.load(sys.stdin)
    client, turns, requests = {"codex": Codex, "gemini": Gemini, "claude": Claude}[name](), iter(script), []

    def answer(request):
        if not request.path.partition("?")[0].endswith(client.route):
            return failure(404, "Not Found")
        requests.append(request.body)
        return client.reply(next(turns, "Done."), len(requests), repo)

    with JsonServer(answer) as server:
        arguments, env = client.start(Path(home), server.root, prompt)
        env |= {"HOME": home, "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        command = ["env", "-i", *(f"{key}={value}" for key, value in env.items()), f"{programs}/{name}", *arguments]
        done = subprocess.run(command, cwd=repo, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=500)
    print(json.dumps([done.returncode, done.stdout + done.stderr, requests]))


if __name__ == "__main__":
    _main()
