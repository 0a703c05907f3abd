"""Reading questions about images, and probing with image pairs."""

import asyncio
import base64
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.probe.items import read_items
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.probe.probed_models import read_probed_models
from ctxagent.evals.probe.run import Probe
from ctxagent.evals.probe.visual_questions import read_visual_questions
from ctxagent.evals.probe.visual_rows import VisualRow
from ctxagent.evals.rows import SourceRow
from ctxagent.store import CtxagentError, InputError, load_config
from support.pictures import colour_of, encoded, pictures_in, scene
from support.servers import JsonServer, failure, prompt_text, vllm_routes
from support.tasks import save_rows

RED = encoded(scene("red"))
PAIR = {"medium": "image", "query": "Colour?", "answer": "red", "supporting": "red.png", "near_miss": "blue.png"}
MIRROR = PAIR | {"answer": "blue", "supporting": "blue.png", "near_miss": "red.png"}
CHOICES = "Colour?\nA. blue\nB. red"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for colour in ("red", "blue"):
        scene(colour).save(folder / f"{colour}.png")
    return folder


@pytest.fixture
def probe(folder, tmp_path):
    def probe(*specs, source=None, method="auto", **settings):
        items = read_items([str(source or save_rows(folder / "pairs.jsonl", [PAIR, MIRROR]))], None, None)
        models = read_probed_models(specs, lambda own: load_config(overrides={"model": own | settings}).model, method)
        return asyncio.run(Probe(items, tmp_path / "out", 2, print, lambda *_: None).run(models)).models[0]

    return probe


@pytest.mark.parametrize(
    ("row", "question", "answers"),
    [
        ({"image": "red.png", "question": "Colour?", "answer": "red", "also": ["rose"]}, "Colour?", ["red", "rose"]),
        ({"images": ["red.png"], "problem": "<image>\nCount?", "answer": 0}, "Count?", ["0"]),
        ({"file_name": "red.png", "query": "Colour?", "label": ["red"]}, "Colour?", ["red"]),
        ({"image": "red.png", "question": "Q", "answers": [{"answer": a} for a in "abbbbccc"]}, "Q", ["b", "c"]),
        ({"image": "red.png", "question": "Q", "solution": "So \\boxed{4}."}, "Q", ["4"]),
        ({"image": "red.png", "question": "N?", "choices": [10, 20], "answer": 20}, "N?\nA. 10\nB. 20", ["B", "20"]),
        (
            {"image": "red.png", "question": "Colour?", "choices": {"A": "blue", "B": "red"}, "answer": "(B)"},
            CHOICES,
            ["B", "red"],
        ),
        ({"image": "red.png", "question": "Colour?", "choices": ["blue", "red"], "answer": 1}, CHOICES, ["B", "red"]),
        (
            {"image": "red.png", "question": "Colour?", "choices": ["blue", "red"], "answer": "red"},
            CHOICES,
            ["B", "red"],
        ),
        ({"image": "red.png", "question": "N?", "choices": ["1", "0"], "answer": 0}, "N?\nA. 1\nB. 0", ["A", "1"]),
        (
            {"image_1": "red.png", "question": "<image 1> Colour?", "options": "['blue', 'red']", "answer": "B"},
            CHOICES,
            ["B", "red"],
        ),
        (
            {
                "images": [{"bytes": None, "path": "red.png"}],
                "prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": "<image>Colour?"}],
                "reward_model": {"ground_truth": "red"},
            },
            "Colour?",
            ["red"],
        ),
        ({"image": "red.png", "problem": "Q", "solution": "<think>x</think><answer> 3 </answer>"}, "Q", ["3"]),
        ({"image": "red.png", "conversations": [{"value": "<image>\nQ"}, {"value": "red"}]}, "Q", ["red"]),
        (
            {"images": [f"data:;base64,{base64.b64encode(RED).decode()}"], "texts": [{"user": "Q", "assistant": "a"}]},
            "Q",
            ["a"],
        ),
        (PAIR, "Colour?", ["red"]),
    ],
)
def test_layouts(folder, row, question, answers):
    (read,) = read_visual_questions(str(save_rows(folder / "rows.jsonl", [row])))
    assert (read.question, [read.answer, *read.also], Path(read.image).read_bytes()) == (question, answers, RED)


def test_a_benchmark_from_the_hub_is_marked_and_its_images_stay_undecoded(tmp_path, monkeypatch):
    import datasets

    rows = {"image": [{"bytes": RED[:200], "path": None}], "question": ["Q"], "answer": ["a"]}
    split = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    monkeypatch.setattr(datasets, "load_dataset", lambda _: {"testmini": split})
    split.to_parquet(tmp_path / "validation-00000.parquet")
    (hub,) = read_visual_questions("AI4Math/MathVista:testmini")
    (file,) = read_visual_questions(str(tmp_path / "validation-00000.parquet"))
    assert [(each.split, each.evaluation) for each in (hub, file)] == [("test", True), ("dev", False)]
    assert hub.image == file.image and Path(hub.image).read_bytes() == RED[:200]
    with pytest.raises(InputError, match="has no split `train`"):
        list(read_visual_questions("AI4Math/MathVista"))


def test_the_papers_file_gives_its_questions_to_one_reader_and_its_pairs_to_the_other(folder):
    rows = [
        {"problem": "<image>Colour?", "images": ["red.png"], "answer": "A"},
        {"problem": "A:<image> B:<image>", "images": ["blue.png", "red.png"], "answer": "B"},
        {"problem": "1 + 1?", "images": [], "answer": "2"},
    ]
    source, left_out = str(save_rows(folder / "rows.jsonl", rows)), Counter()
    assert [each.question for each in read_visual_questions(source, left_out)] == ["Colour?"]
    assert left_out == {"questions with no image": 1}
    parts = "A:", folder / "blue.png", " B:", folder / "red.png", "\nOutput A or B directly."
    assert list(read_pairs(source)) == [(parts, "B")]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (PAIR | {"near_miss": "gone.png"}, "line 1 names the image gone.png"),
        (PAIR | {"near_miss": "a\0.png"}, "names the image"),
        (PAIR | {"near_miss": "https://example.invalid/a.png"}, "Download it"),
        (PAIR | {"medium": "video"}, "`medium`"),
        ({"problem": "<image>", "images": ["red.png", "blue.png"], "answer": "A"}, "one <image>"),
        ({"image": "red.png", "question": "Q", "answer": "a", "split": "tset"}, "has the split `tset`"),
        ({"version": 2, "image": "red.png", "question": "Q", "answer": "a"}, "Upgrade"),
    ],
)
def test_bad_rows_are_named(folder, row, said):
    reader = read_visual_questions if "question" in row else read_pairs
    with pytest.raises(InputError, match=said):
        list(reader(str(save_rows(folder / "rows.jsonl", [row]))))


COLUMNS = "question prompt answer answers options texts user messages role content images"
NAMES = st.sampled_from(COLUMNS.split())
VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.text("AB[]'1,<>", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES))
def test_any_row_gives_whole_questions_or_none(fields):
    row = VisualRow(SourceRow("row", fields), Path())
    assert all(row.images)
    assert all(question and answers and answers[0] for question, answers in row.exchanges())


def seeing(request):
    """A server of each kind whose model looks at the first image."""
    body = request.body
    if not body:
        return {"data": [{"id": "m"}]}
    content = body["messages"][0]["content"]
    is_first = isinstance(content, str) or f"Answer:\n{colour_of(pictures_in(content)[0])}" in content[0]["text"]
    letter = "A" if is_first else "B"
    if request.path == "/v1/messages":
        assert [part["type"] for part in content] == ["text", "image", "text", "image", "text"]
        return {"content": [{"type": "text", "text": f"Image {letter}"}], "usage": {"input_tokens": 1}}
    logprobs = {"content": [{"top_logprobs": [{"token": letter, "logprob": 0}]}]}
    return {"choices": [{"message": {"content": f"Answer: {letter}"}, "logprobs": logprobs}]}


@pytest.mark.parametrize("settings", [{"method": "logits"}, {"method": "generate"}, {"api": "anthropic"}])
def test_a_served_model_is_shown_both_images_in_both_orders(probe, settings):
    with JsonServer(seeing) as server:
        score = probe(f"m@{server.root}", **settings)
    assert (score.both_orders.value, score.pairs, list(score.by_length)) == (1, 2, ["images"])


def test_answers_outlive_a_move_of_the_folder_and_not_a_change_of_an_image(probe, folder, tmp_path):
    with JsonServer(seeing) as server:
        probe(f"m@{server.root}", method="generate")
        moved, asked = shutil.move(folder, tmp_path / "moved"), len(server.requests)
        probe(f"m@{server.root}", method="generate", source=moved / "pairs.jsonl")
        assert len(server.requests) == asked
        scene("blue", "white").save(moved / "blue.png")
        probe(f"m@{server.root}", method="generate", source=moved / "pairs.jsonl")
        assert len(server.requests) == 2 * asked
        (moved / "blue.png").write_bytes(RED[:200])
        with pytest.raises(InputError, match=r"blue\.png is a damaged"):
            probe(f"m@{server.root}", method="generate", source=moved / "pairs.jsonl")


def test_a_model_without_vision_is_explained(probe):
    server = JsonServer(
        lambda request: failure(400, "m is not a multimodal model") if request.body else seeing(request)
    )
    with server, pytest.raises(CtxagentError, match="need a model that takes two images"):
        probe(f"m@{server.root}", method="generate")


def test_a_local_model_and_vllm_give_the_margin_of_a_forward_pass_from_pixels(probe, tmp_path):
    import torch
    import transformers

    from support.vision_models import random_vision_model

    place = random_vision_model(tmp_path / "model", "idefics3")
    model, processor = (
        kind.from_pretrained(place) for kind in (transformers.AutoModelForImageTextToText, transformers.AutoProcessor)
    )
    tokenizer = processor.tokenizer

    def vllm(request):
        body = request.body
        if reply := vllm_routes(request, tokenizer):
            return reply
        text = prompt_text(body, tokenizer)
        inputs = processor(text=text, images=pictures_in(body["messages"][0]["content"]), return_tensors="pt")
        with torch.inference_mode():
            scores = model(**inputs).logits[0, -1].log_softmax(-1)
        top = [{"token": f"token_id:{n}", "logprob": float(scores[n])} for n in body["logprob_token_ids"]]
        return {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}

    with JsonServer(vllm) as server:
        probe(str(place), f"@{server.root}")
    answers = list(map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines()))
    local, served = ({a["question"]: a["margin"] for a in answers if a["label"] == name} for name in (str(place), "m"))
    assert len(set(local.values())) == 4 and local == pytest.approx(served, abs=1e-4)
