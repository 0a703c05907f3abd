"""The batched sampler, against one plain forward pass over each finished sequence."""

import asyncio
import random
import re
from itertools import pairwise

import pytest
import torch

from ctxagent.models.local.decoding import OneByOneDecoder, PackedDecoder, decoder_for
from ctxagent.models.local.loading import load_model
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.tokens import Sampling
from support.models import random_model

PATTERN = r'<action>\{"tool": "(view|bash)", "path": "[a-z]{1,12}"\}</action>'


@pytest.fixture(scope="module", params=[PackedDecoder, OneByOneDecoder])
def loaded(request, tmp_path_factory):
    model, tokenizer = load_model(str(random_model(tmp_path_factory.mktemp("model"))))
    if request.param is OneByOneDecoder:
        model.config.model_type = "other"
    assert isinstance(decoder_for(model), request.param)
    return model, tokenizer


async def episode(sampler, number):
    """All begin alike, for longer than one step takes in, and each has three turns."""
    chance, ids, turns = random.Random(number), list(range(100, 400)), []
    for turn in range(3):
        ids = ids + [chance.randrange(100, 999) for _ in range(chance.randint(1, 40))]
        sampling = Sampling(chance.choice([1, 7, 60]), PATTERN, temperature=0.6, top_p=0.8, seed=number * 3 + turn)
        turns.append((ids, sampling, await sampler.sample(ids, sampling)))
        ids = ids + turns[-1][2].ids
    return turns


def test_sequences_in_one_batch_do_not_affect_each_other(loaded):
    model, tokenizer = loaded

    async def together_and_alone():
        sampler = Sampler(model, tokenizer)
        together = await asyncio.gather(*(episode(sampler, number) for number in range(4)))
        return together, await episode(Sampler(model, tokenizer), 3)

    together, alone = asyncio.run(together_and_alone())
    assert [sample.ids for _, _, sample in together[3]] == [sample.ids for _, _, sample in alone]
    for turns in together:
        ids = turns[-1][0] + turns[-1][2].ids
        with torch.no_grad():
            logprobs = model(torch.tensor([ids]), logits_to_keep=len(ids) - 299).logits[0].log_softmax(-1)
        for prompt, sampling, sample in turns:
            expected = [logprobs[len(prompt) - 300 + n, token].item() for n, token in enumerate(sample.ids)]
            assert sample.logprobs == pytest.approx(expected, abs=1e-3)
            text = tokenizer.decode(sample.ids, skip_special_tokens=True)
            assert len(sample.ids) == sampling.limit or re.fullmatch(PATTERN, text)
        assert all(later.reused >= len(prompt) for (prompt, _, _), (_, _, later) in pairwise(turns))
    if isinstance(decoder_for(model), PackedDecoder):
        assert [turns[0][2].reused >= 256 for turns in together] == [False, True, True, True]


def test_a_cancelled_request_leaves_the_others_running(loaded):
    async def cancel_one():
        sampler = Sampler(*loaded)
        endless = asyncio.create_task(sampler.sample([5, 6], Sampling(4000, "[a-z]{4000}")))
        await sampler.sample([7, 8], Sampling(3, seed=0))
        assert not endless.done()
        endless.cancel()
        return await sampler.sample([7, 8], Sampling(3, seed=0))

    assert len(asyncio.run(cancel_one()).ids) == 3


def test_shared_and_guessed_rows_save_passes_and_change_no_sample(loaded, monkeypatch):
    """The prompt repeats two letters and the grammar allows no others, so many guesses come true."""
    model, tokenizer = loaded
    letters = [tokenizer.convert_tokens_to_ids(letter) for letter in "qz"]
    prompt, seeds = random.Random(0).choices(letters, k=60), [1, 2, 3, 1, 1]

    def run(seeds):
        sampler, fed = Sampler(model, tokenizer), []
        extend = sampler._decoder.extend
        monkeypatch.setattr(sampler._decoder, "extend", lambda feeds: fed.extend(feeds) or extend(feeds))

        async def sample_all():
            return await asyncio.gather(*(sampler.sample(prompt, Sampling(24, "[qz]+", 1, seed=n)) for n in seeds))

        return asyncio.run(sample_all()), len(fed)

    together, feeds = run(seeds)
    can_rewind = decoder_for(model).can_rewind
    monkeypatch.setattr(PackedDecoder, "can_rewind", False)
    alone = {seed: run([seed]) for seed in set(seeds)}
    for seed, sample in zip(seeds, together, strict=True):
        (expected,), _ = alone[seed]
        assert (sample.ids, sample.logprobs) == (expected.ids, pytest.approx(expected.logprobs, abs=1e-3))
    assert feeds < sum(count for _, count in alone.values()) * (0.9 if can_rewind else 1)
