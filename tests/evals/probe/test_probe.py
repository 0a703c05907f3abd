"""The probe, against scripted servers that read the question, and a real model with a real tokenizer."""

import asyncio
import json
import signal
import subprocess
import threading

import pytest

from ctxagent.evals.probe.items import read_items
from ctxagent.evals.probe.probed_models import read_probed_models
from ctxagent.evals.probe.run import Probe
from ctxagent.evals.statistics import wilson_interval
from ctxagent.store import CtxagentError, load_config
from support.command import CTXAGENT, ctxagent, wait_until
from support.models import TINY_MODEL
from support.servers import JsonServer, failure, vllm_routes
from support.tasks import save_rows

KEY = "sk-never-shown-1234"


def pair(number, padding=0, **fields):
    sides = {"supporting": f"x = {number} RIGHT", "near_miss": f"x = {number} WRONG"}
    return {"query": "What is x?" + " " * padding, "answer": str(number), **sides, **fields}


def truth(question):
    return "A" if question.find("RIGHT") < question.find("WRONG") else "B"


def chat(reply):
    """`reply` maps a question and its request to text, to log-probabilities by token, or to a failure."""

    def answer(request):
        if request.path == "/v1/models":
            return {"data": [{"id": "served"}]}
        said = reply(request.body["messages"][0]["content"], request.body)
        if isinstance(said, dict):
            top = [{"token": token, "logprob": logprob} for token, logprob in said.items()]
            return {"choices": [{"message": {"content": "The"}, "logprobs": {"content": [{"top_logprobs": top}]}}]}
        return {"choices": [{"message": {"content": said}}]} if isinstance(said, str) else said

    return JsonServer(answer)


@pytest.fixture
def probe(tmp_path):
    def probe(rows, *specs, method="auto", split=None, limit=None, **settings):
        items = read_items([str(save_rows(tmp_path / "pairs.jsonl", rows))], split, limit)
        models = read_probed_models(specs, lambda own: load_config(overrides={"model": own | settings}).model, method)
        return asyncio.run(Probe(items, tmp_path / "out", 4, print, lambda *_: None).run(models)).models

    return probe


def test_a_model_that_always_says_a_is_at_chance_and_wholly_biased(probe):
    with chat(lambda *_: "A") as biased, chat(lambda question, _: f"Answer: {truth(question)}") as sound:
        first, second = probe([*map(pair, range(10)), pair(0)], f"@{biased.root}", f"served@{sound.root}")
    assert (first.model, second.model, first.method) == ("served", "served (2)", "generate")
    assert (first.accuracy.value, first.both_orders.value, first.position_bias) == (0.5, 0, 0.5)
    assert first.accuracy.interval == wilson_interval(0.5, 10)
    assert (second.accuracy.value, second.position_bias, second.versus_first.value) == (1, 0, 0.5)
    assert second.versus_first.p_value == pytest.approx(2 / 2**10)


def test_logits_show_a_skill_that_bias_hides(probe):
    def leaning(question, _):
        return {"The": -0.1, "A": -9, " A": -1, "B": -4 if truth(question) == "A" else -2, "a": 0}

    with chat(leaning) as server:
        (score,) = probe([pair(1), pair(2)], f"m@{server.root}")
    assert (score.method, score.accuracy.value, score.order_free.value, score.mean_margin) == ("logits", 0.5, 1, 1)


def test_unparsed_replies_and_long_questions_are_counted_apart(probe):
    def reply(question, body):
        if body.get("logprobs"):
            return failure(403, "You are not allowed to request logprobs from this model")
        if len(question) > 9000:
            return failure(400, "This model's maximum context length is 2048 tokens.")
        return "It could be either." if "x = 1" in question else truth(question)

    rows = [pair(1, kind="b"), pair(2, 5000, kind="a"), pair(3, 400_000, kind="a"), pair(4, 500_000, kind="c")]
    with chat(reply) as server:
        (score,) = probe(rows, f"m@{server.root}")
        with pytest.raises(CtxagentError, match="gives no letter logits"):
            probe(rows, f"m@{server.root}", method="logits")
    assert (score.unparsed, score.too_long, score.accuracy.value, score.accuracy.pairs) == (2, 2, 0.5, 2)
    lengths = [(name, group.accuracy and group.accuracy.value) for name, group in score.by_length.items()]
    assert lengths == [("≤1k", 0), ("≤2k", 1), ("≤128k", None), (">128k", None)]
    assert (score.by_kind["a"].pairs, score.by_kind["a"].too_long) == (2, 1)


def test_released_rows_are_asked_once_as_they_are_and_anthropic_is_spoken_to_natively(probe, monkeypatch):
    def answer(request):
        assert request.headers["x-api-key"] == KEY
        if request.path != "/v1/messages":
            return {"data": []}
        blocks = [{"type": "thinking", "thinking": "Answer: A"}, {"type": "text", "text": "B"}]
        return {"content": blocks, "usage": {"input_tokens": 9}, "stop_reason": "end_turn"}

    monkeypatch.setenv("OTHER_KEY", KEY)
    rows = [
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "One?"}]}], "correct_answer": "B"},
        {"prompt": "Two?", "correct_answer": "(b)"},
    ]
    with JsonServer(answer) as server:
        (score,) = probe(rows, f"claude@{server.root}#OTHER_KEY", api="anthropic")
    assert sorted(r.body["messages"][0]["content"] for r in server.requests if r.body) == ["One?", "Two?"]
    assert (score.accuracy.value, score.both_orders, score.position_bias) == (1, None, 0)


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([], {}, "There is no pair"),
        ([pair(1), '{"query": '], {}, "line 2 is not a pair"),
        ([{"query": "q"}], {}, "`answer`: Field required"),
        ([pair(1, version=2)], {}, "Upgrade ctxagent"),
        ([{"prompt": "q", "correct_answer": "C"}], {}, "A or B"),
        ([pair(1)], {"split": "test"}, "They are in: train"),
        ([pair(1)], {"method": "generate"}, "is local"),
    ],
)
def test_bad_input_is_explained(probe, rows, options, said):
    with pytest.raises(CtxagentError, match=said):
        probe(rows, "model", **options)


def test_the_command_survives_ctrl_c_and_asks_nothing_twice(tmp_path, monkeypatch):
    asked, release = [], threading.Event()

    def reply(question, _):
        asked.append(question)
        if len(asked) == 4:
            release.wait(60)
        return f"Your key is {KEY}.\n{truth(question)}"

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    rows = [pair(0), *(pair(number, kind="[red]$\\x$\x1b[2J", split="test") for number in range(1, 6))]
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    with chat(reply) as server:
        arguments = ["eval", "probe", str(pairs), "--base-url", server.root, "--method", "generate", "--workers", "1"]
        arguments += ["--split", "test", "--limit", "3", "--out", str(tmp_path / "out")]
        with subprocess.Popen([CTXAGENT, *arguments, "--json"], stdout=subprocess.PIPE) as first:
            wait_until(lambda: len(asked) == 4)
            first.send_signal(signal.SIGINT)
            assert "To resume" in json.loads(first.communicate()[0])["error"] and first.returncode == 130
        release.set()
        with (tmp_path / "out/answers.jsonl").open("a") as answers:
            answers.write('{"choice": "cut sh')
        report = json.loads(ctxagent(*arguments, "--json").stdout)
        shown = ctxagent(*arguments).stdout
    assert (len(asked), report["pairs"], report["models"][0]["accuracy"]["value"]) == (7, 3, 1)
    assert "[red]$\\x$" in shown and "\x1b" not in shown
    assert (tmp_path / "out/probe.png").read_bytes().startswith(b"\x89PNG")
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A real architecture and tokenizer, with few weights, drawn at random."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=200, initializer_range=0.5, **sizes
    )
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


def margins(tmp_path, label):
    answers = map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines())
    return {each["correct"]: each["margin"] for each in answers if each["label"] == label and each["margin"]}


def test_a_local_model_and_vllm_give_the_margin_of_a_whole_forward_pass(probe, small_model, tmp_path):
    import torch

    folder, model, tokenizer = small_model

    def log_probabilities(ids):
        with torch.inference_mode():
            return model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)

    def vllm(request):
        body = request.body
        if reply := vllm_routes(request, tokenizer, 200):
            return reply
        scores = log_probabilities(body["prompt"])
        top = {f"token_id:{token}": float(scores[token]) for token in body["logprob_token_ids"]}
        return {"choices": [{"logprobs": {"top_logprobs": [top]}}]}

    with JsonServer(vllm) as server:
        scores = probe([pair(1), pair(2, query="word " * 200)], str(folder), f"@{server.root}")
    assert [(score.method, score.too_long) for score in scores] == [("logits", 1)] * 2
    expected = {}
    for text, correct in read_items([str(tmp_path / "pairs.jsonl")], None, 1)[0].questions:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        a, space_a, b, space_b = log_probabilities(ids["input_ids"])[
            [tokenizer.encode(letter)[0] for letter in ("A", " A", "B", " B")]
        ]
        expected[correct] = pytest.approx(float(max(a, space_a) - max(b, space_b)), abs=1e-4)
    assert margins(tmp_path, str(folder)) == expected and margins(tmp_path, "m") == expected


def test_an_adapter_trained_again_into_the_same_folder_is_asked_again(probe, small_model, tmp_path):
    import peft
    import transformers

    seen = []
    for _ in range(2):
        base = transformers.AutoModelForCausalLM.from_pretrained(str(small_model[0]))
        settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
        probe([pair(1)], str(tmp_path / "adapter"))
        seen.append(margins(tmp_path, str(tmp_path / "adapter")))
    assert len(seen[0]) == 2 and seen[0] != seen[1]
