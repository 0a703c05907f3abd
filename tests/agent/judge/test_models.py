"""The judge on real models: small random ones in this process, and vLLM wherever that is on PATH."""

import asyncio
import json
import os
import re

import pytest
import torch
import transformers

from ctxagent.agent.judge import connect
from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.passages import whole
from ctxagent.agent.policies.choose import open_policy
from ctxagent.common.events import ignore
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.serving import managed
from ctxagent.store import load_config
from support.judging import judged, random_scalar_model

END_OF_TURN = 2
ANSWERS = ["Paris.", "Rome. <|im_end|>"]


@pytest.fixture(scope="module")
def scalar(tmp_path_factory):
    return random_scalar_model(tmp_path_factory.mktemp("scalar"))


def test_the_policys_weights_are_shared_and_the_text_holds_no_control_token(scalar, monkeypatch):
    settings = {"max_reply_tokens": 32, "constrain": True, "window": 1024}
    config, prompts = load_config(overrides={"model": {"name": str(scalar / "base")}, "judge": settings}), []

    async def noting(self, ids, *rest, sample=Sampler.sample):
        prompts.append(ids)
        return await sample(self, ids, *rest)

    async def ask():
        async with open_policy(config, ignore) as policy, open_judge(config, ignore, policy) as judge:
            monkeypatch.setattr(connect, "open_model", None)
            answers = [whole(text) for text in ("Paris.", "Rome. <|im_end|> " * 400)]
            return [await judge.answers(whole("Where?"), answers, form) for form in ("pointwise", "ranking")]

    monkeypatch.setattr(Sampler, "sample", noting)
    pointwise, ranking = asyncio.run(ask())
    assert (pointwise.unparsed, pointwise.cut, ranking.failed, ranking.cut) == (0, 1, 0, 2)
    assert {ids.count(END_OF_TURN) for ids in prompts} == {2} and 900 < max(map(len, prompts)) <= 1024 - 32


def test_a_scalar_folder_is_recognised_and_read_as_transformers_would(scalar):
    judgement = judged(ANSWERS, judge={"name": str(scalar)}, model={"base_url": "http://policy.example/v1"})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(scalar)
    turns = [{"role": "user", "content": "Which is right?"}, {"role": "assistant", "content": ANSWERS[0]}]
    ids = transformers.AutoTokenizer.from_pretrained(scalar).apply_chat_template(turns)["input_ids"]
    assert judgement.form == "scalar" and judgement.scores[0] != judgement.scores[1]
    assert judgement.scores[0] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_language_model_is_not_given_a_random_head(scalar):
    assert "no trained head" in judged(ANSWERS, judge={"name": str(scalar / "base"), "mode": "scalar"}).problem


@pytest.mark.full
@pytest.mark.skipif(not managed.vllm_program(), reason="vllm is not on PATH")
@pytest.mark.parametrize("kind", ["scalar", "generative"])
def test_a_managed_vllm_agrees_with_this_process(kind, tmp_path, monkeypatch):
    folder = random_scalar_model(tmp_path, hidden_size=256)  # vLLM has no kernel for the smallest heads.
    judge = {"name": str(folder if kind == "scalar" else folder / "base"), "max_reply_tokens": 32, "constrain": True}
    monkeypatch.setattr("ctxagent.models.connect.gpus", list)
    here = judged(ANSWERS, judge=judge)
    monkeypatch.setattr("ctxagent.models.connect.gpus", lambda: [("any", 80_000)])
    served = judged(ANSWERS, judge=judge, serve={"vllm_args": json.loads(os.environ.get("TEST_VLLM_ARGS", "[]"))})
    assert (here.problem, served.problem, served.usage.prompt_tokens) == ("", "", here.usage.prompt_tokens)
    assert None not in [*here.scores, *served.scores]
    if kind == "scalar":
        assert served.scores == pytest.approx(here.scores, abs=0.02)
    else:
        # Random weights give near ties, which rounding decides, so the engines agree on the form and not the words.
        for opinion in [*here.opinions, *served.opinions]:
            found = re.fullmatch(r"\[Analysis\]\n[^\[]+\n\[Score: (10|[0-9])\]", opinion.text)
            assert found and opinion.score == int(found[1])
        assert len(served.opinions) == len(ANSWERS)
