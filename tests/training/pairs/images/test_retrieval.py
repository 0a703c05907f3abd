"""Retrieval, with real encoders of a few random layers, and a real index."""

import numpy as np
import pytest

from ctxagent.store import InputError
from ctxagent.store.pair import VisualQuestion
from ctxagent.training.pairs.images import nearest
from ctxagent.training.pairs.images.pool import meanings
from ctxagent.training.pairs.images.retrieve import RetrievalSettings, retrieve
from support.pictures import encoded, save_pool, scene


def random_encoder(folder, family):
    import torch
    import transformers

    torch.manual_seed(0)
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, processor = layers | {"image_size": 32, "patch_size": 8}, f"{family}ImageProcessor"
    if family == "Bit":
        config, sizes = transformers.Dinov2Config(**vision), '"size": {"shortest_edge": 64}, "crop_size": 32'
    else:
        config = transformers.SiglipConfig(text_config=layers | {"vocab_size": 8}, vision_config=vision)
        sizes = '"size": {"height": 32, "width": 32}'
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(f'{{"image_processor_type": "{processor}", {sizes}}}')
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return random_encoder(tmp_path_factory.mktemp("encoder"), "Siglip")


@pytest.fixture
def retrieved(tmp_path, encoder):
    def retrieved(*rows, **search):
        search = RetrievalSettings(**{"embedder": encoder, "min_similarity": 0} | search)
        return retrieve([str(save_pool(tmp_path / "pool", *rows))], search, lambda *_: None)

    return retrieved


def row(colour, ground="white", **fields):
    return {"image": scene(colour, ground), "answer": colour, **fields}


def test_each_image_joins_the_most_similar_one_with_another_answer(retrieved):
    found = retrieved(row("red"), row("green", "navy"), row("blue"), row("yellow", "navy"))
    assert sorted(sorted(pair.answer for pair in couple) for couple in found.made) == [
        ["blue", "red"],
        ["green", "yellow"],
    ]
    assert found.made[0][0].similarity >= found.made[1][0].similarity


@pytest.mark.parametrize(
    ("rows", "search", "step"),
    [
        ([], {}, "read"),
        ([row("red")], {}, "near neighbours"),
        ([row("red"), row("blue", "black")], {"min_similarity": 0.9999}, "similar enough"),
        ([row("red", split="train"), row("blue", split="test")], {}, "same split"),
        ([row("red", answer="1,000"), row("blue", answer="$1000.0")], {}, "different answers"),
        ([row("red", choices=["red", "x"]), row("blue", choices=["x", "red"], answer=1)], {}, "different answers"),
        ([row("red"), row("blue", question="Who took this photo?")], {}, "related questions"),
        (
            [
                row("red"),
                row("blue") | {"image": encoded(scene("red", "white").resize((210, 140)), "jpeg", quality=85)},
            ],
            {},
            "no copy of an image",
        ),
    ],
)
def test_the_filter_that_left_nothing_is_named(retrieved, rows, search, step):
    found = retrieved(*rows, **search)
    assert not found.made and f"Nothing passed `{step}`" in found.funnel.why_empty()


def test_a_copy_of_a_chosen_image_joins_no_other_couple(retrieved):
    copy = row("red", split="test") | {"image": encoded(scene("red", "white"), "webp", lossless=True)}
    assert (
        len(retrieved(row("red", split="train"), row("blue", split="train"), copy, row("green", split="test")).made)
        == 1
    )


def test_each_image_is_embedded_once_and_a_damaged_one_is_named(retrieved, tmp_path, monkeypatch):
    from ctxagent.training.pairs.images.embedder import Embedder

    embedder, embed, counts = random_encoder(tmp_path / "dino", "Bit"), Embedder.embed, []
    monkeypatch.setattr(Embedder, "embed", lambda self, pictures: counts.append(len(pictures)) or embed(self, pictures))
    rows = [row("red"), row("red", question="And?"), row("blue"), {"image": b"GIF89a", "answer": "a"}]
    first, again = retrieved(*rows, embedder=embedder), retrieved(*rows, row("black", "black"), embedder=embedder)
    assert counts == [2, 1] and first.made == again.made != []
    assert "3.png is a damaged" in first.skipped[0].reason
    with pytest.raises(InputError, match="Could not embed"):
        retrieved(*rows, embedder=str(tmp_path / "pool"))


def test_a_large_pool_is_searched_in_cells_and_finds_its_twins(monkeypatch):
    chance = np.random.default_rng(0)
    vectors = np.repeat(chance.normal(size=(3200, 32)), 2, axis=0) + 0.1 * chance.normal(size=(6400, 32))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)
    monkeypatch.setattr(nearest, "MOST_SEARCHED_EXACTLY", 0)
    couples, similarities = nearest.find_nearest(vectors, lambda *_: None).matches()
    close = {tuple(couple) for couple in couples[similarities > 0.9].tolist()}
    assert close <= {(n, n + 1) for n in range(0, 6400, 2)} and len(close) > 3190


def test_an_image_that_is_in_two_splits_counts_as_held_out(retrieved):
    rows = row("red", split="train"), row("red", split="test"), row("blue", split="train"), row("green", split="test")
    assert [(pair.answer, pair.split) for pair in retrieved(*rows).made[0]] == [("red", "test"), ("green", "test")]


def test_an_image_with_the_same_question_wins_over_a_more_similar_one(retrieved):
    rows = row("red"), row("blue", question="What colour is the toy?"), row("green", "navy")
    assert [pair.answer for pair in retrieved(*rows, min_similarity=-1).made[0]] == ["red", "green"]


@pytest.mark.parametrize(
    ("one", "other"),
    [(("N?", "Two"), ("N?", "2")), (("N?", ".5"), ("N?", "0.50")), (("Q\nA. cat\nB. dog", "A"), ("Q\n(B) cat", "B"))],
)
def test_one_answer_in_two_spellings_means_the_same(one, other):
    first, second = (VisualQuestion(id="q", image="i.png", question=text, answer=said) for text, said in (one, other))
    assert meanings(first) == meanings(second)
