"""Editing, against a server that keeps to the published `images/edits` API."""

import base64
import email
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image, ImageChops, ImageDraw, ImageOps

from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.training.pairs.images.difference import exact_region
from support.command import ctxagent
from support.pictures import colour_of, encoded, save_pool, scene
from support.servers import ModelServer

FIELDS = {"image", "prompt", "model", "size", "quality", "n", "mask", "background", "output_format"}
KEY = "sk-editor-key-1234"


def edited(picture, prompt):
    """Like an image model, it redraws everything, with some grain and a warmer tint."""
    if "ball" in prompt:
        height = picture.width * 2 // 3 if "wide" in prompt else picture.height
        ImageDraw.Draw(picture).circle((picture.width / 4, height / 2), height / 7, "blue")
    picture = ImageOps.mirror(picture) if "Flip" in prompt else picture
    grain = Image.effect_noise(picture.size, 4).convert("RGB")
    return ImageChops.add(ImageChops.add(picture, Image.new("RGB", picture.size, (9, 4, 0))), grain, offset=-128)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
        parts = {part.get_param("name", header="content-disposition"): part for part in message.get_payload()}
        self.server.requests.append(fields := {name: part.get_payload(decode=True) for name, part in parts.items()})
        status, answer = self.answer(parts, fields)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer if status == 200 else {"error": {"message": answer}}).encode())

    def answer(self, parts, fields):
        if self.path != "/v1/images/edits" or self.headers["Authorization"] != f"Bearer {KEY}":
            return 401, "Incorrect API key provided"
        if unknown := set(fields) - FIELDS:
            return 400, f"Unknown parameter: {unknown.pop()}"
        if parts["image"].get_content_type() != "image/png" or not parts["image"].get_filename():
            return 400, "Invalid file 'image': unsupported mimetype"
        if fields["size"] not in (b"1024x1024", b"1536x1024", b"1024x1536"):
            return 400, "Invalid size"
        if b"blood" in fields["prompt"]:
            return 400, "Your request was rejected by the safety system."
        if b"badly" in fields["prompt"] and len(self.server.requests) == 1:
            return 200, {"data": [{"b64_json": ""}]}
        picture = edited(Image.open(io.BytesIO(fields["image"])), fields["prompt"].decode())
        picture = picture.resize(map(int, fields["size"].split(b"x")))
        return 200, {"created": 1, "data": [{"b64_json": base64.b64encode(encoded(picture, "jpeg")).decode()}]}

    def log_message(self, *_):
        pass


@pytest.fixture
def editor(monkeypatch):
    monkeypatch.setenv("EDITOR_KEY", KEY)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def proposer(body):
    """The question holds the proposal."""
    texts = "".join(part.get("text", "") for part in body["messages"][0]["content"])
    return "VERDICT: valid" if "VERDICT" in texts else texts.split("\n")[1].replace(" / ", "\n")


def edit(tmp_path, editor, proposals, *options, size=(300, 200)):
    rows = [
        {"image": scene("red", (90, 140, n), size), "question": p, "answer": "red"} for n, p in enumerate(proposals)
    ]
    with ModelServer([proposer] * 99) as model:
        arguments = "--base-url", model.url, "--editor", f"painter@{editor.url}#EDITOR_KEY", *options, "--json"
        done = ctxagent("pairs", "edit", save_pool(tmp_path / "pool", *rows), "--out", tmp_path / "p.jsonl", *arguments)
    return json.loads(done.stdout), model.completions


def test_only_a_local_edit_that_changes_the_answer_is_kept_and_nothing_is_paid_for_twice(tmp_path, editor):
    proposals = ["**EDIT:** Paint the ball / **ANSWER:** blue", "EDIT: none", "EDIT: Polish it / ANSWER: Red."]
    proposals += [f"EDIT: {wish} / ANSWER: blue" for wish in ("Add blood", "Do nothing", "Flip it")]
    result, asked = edit(tmp_path, editor, proposals, "--edit-option", "quality=low")
    assert {row["filter"]: row["dropped"] for row in result["funnel"] if row["dropped"]} == dict.fromkeys(
        ["an edit is proposed", "the answer changes", "the editor agrees", "the change shows", "the change is local"], 1
    )
    assert (len(asked), len(editor.requests), editor.requests[0]["quality"]) == (8, 4, b"low")
    pairs = list(read_pairs(str(tmp_path / "p.jsonl")))
    before, after = (Image.open(pair.supporting) for pair in pairs)
    assert [colour_of(before), colour_of(after)] == [pair.answer for pair in pairs] == ["red", "blue"]
    assert exact_region(before, after) == pytest.approx(pairs[0].region, abs=1)
    assert pairs[0].region == pytest.approx((46, 71, 104, 129), abs=6)
    again, asked = edit(tmp_path, editor, proposals, "--edit-option", "quality=low")
    assert (again["pairs"], asked, len(editor.requests)) == (2, [], 4)


def test_an_image_of_another_shape_comes_back_in_place(tmp_path, editor):
    result, _ = edit(tmp_path, editor, ["EDIT: Paint the wide ball / ANSWER: blue"], "--no-verify", size=(2400, 900))
    before, after = (Image.open(pair.supporting) for pair in read_pairs(str(tmp_path / "p.jsonl")))
    assert result["pairs"] == 2 and before.size == after.size == (1536, 576)


def test_an_answer_that_is_no_image_is_asked_for_again(tmp_path, editor):
    first, second = (edit(tmp_path, editor, ["EDIT: Paint the ball badly / ANSWER: blue"])[0] for _ in range(2))
    assert "no usable image" in first["error"] and second["pairs"] == 2


def test_a_refused_request_stops_the_run_and_is_not_kept(tmp_path, editor):
    result, _ = edit(tmp_path, editor, ["EDIT: Paint the ball now / ANSWER: blue"], "--edit-option", "style=oil")
    assert "Unknown parameter: style" in result["error"] and not (tmp_path / "p.jsonl").exists()


@pytest.mark.full
def test_the_test_server_gets_from_openais_own_client_what_it_gets_from_ours(tmp_path, editor):
    openai = pytest.importorskip("openai")
    edit(tmp_path, editor, ["EDIT: Paint that ball / ANSWER: blue"])
    (ours,) = editor.requests
    texts = {name: value.decode() for name, value in ours.items() if name != "image"}
    client = openai.OpenAI(base_url=editor.url, api_key=KEY)
    answer = client.images.edit(image=("image.png", ours["image"], "image/png"), **texts)
    assert editor.requests == [ours, ours]
    assert colour_of(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))) == "blue"
