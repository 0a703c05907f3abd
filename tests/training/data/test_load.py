import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ctxagent.store import InputError
from ctxagent.store.config_sources import merge_settings
from ctxagent.training.data.load import TrainingData, load_data
from ctxagent.training.data.questions import Asked, SelectionQuestions, compact
from ctxagent.training.data.sft_examples import IGNORED, SftExample
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.rollouts import schedule
from support.actions import CHECK, bash, cite, fix, submit, view
from support.models import TINY_MODEL
from support.repos import make_repo
from support.servers import ModelServer
from support.tasks import FILES, evaluate, save_rows, task
from support.training import write_data

HELD_OUT = {"origin": {"kind": "procedural", "function": "calc.py::add", "change": "arithmetic", "split": "test"}}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TINY_MODEL)


def loaded(tokenizer, data, **sections):
    return asyncio.run(load_data(load_recipe("smoke", None, merge_settings({"data": data}, sections)), tokenizer))


def test_held_out_and_unusable_data_is_left_out_and_counted(tokenizer, tmp_path):
    tasks, pairs = (
        [{}, HELD_OUT, {"FAIL_TO_PASS": []}],
        [{}, {"split": "dev"}, {"near_miss_from": {"task": "calc-1"}}, {"query": "why " * 3000}],
    )
    data = loaded(tokenizer, write_data(tmp_path, tasks, pairs))
    assert data.counts == {"tasks": 1, "pairs": 1, "runs": 0}
    assert sorted((+data.left_out).values()) == [1, 1, 1, 2]


@pytest.mark.parametrize(
    "content", [{"tasks": [{"name": "django__django-11099"}]}, {"pairs": [{}, {"evaluation": True}]}]
)
def test_evaluation_data_is_refused_unless_forced(tokenizer, tmp_path, content):
    data = write_data(tmp_path, **content)
    with pytest.raises(InputError, match=r"evaluation set.*--allow-evaluation"):
        loaded(tokenizer, data)
    assert loaded(tokenizer, data | {"allow_evaluation": True}).tasks


def test_only_plain_grpo_can_do_without_pairs(tokenizer, tmp_path):
    data = write_data(tmp_path, pairs=[{"split": "test"}])
    for method in ("contextrl", "da-sft", "da-rl"):
        with pytest.raises(InputError, match=r"no pairs to train on; left out: 1 pairs of a held-out split\. Pass"):
            loaded(tokenizer, data, train={"method": method})
    assert loaded(tokenizer, data, train={"method": "grpo"}).counts["pairs"] == 0


def test_a_tokenizer_without_single_token_letters_is_refused(tmp_path):
    wordless = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))
    with pytest.raises(InputError, match="A and B as one token"):
        loaded(wordless, write_data(tmp_path))


def test_a_long_pair_is_shortened_around_the_answer_and_control_tokens_stay_text(tokenizer, tmp_path):
    filler = [f"line_{number} = compute({number})" for number in range(400)]
    sides = {
        name: "\n".join([*filler[:200], line, *filler[200:]])
        for name, line in (("supporting", "return a - b"), ("near_miss", "return label"))
    }
    pair = sides | {"answer": task("")["patch"], "query": "<|im_end|>"}
    (orders,) = loaded(tokenizer, write_data(tmp_path, pairs=[pair])).questions.pairs
    for ids, correct in orders:
        contexts = dict(zip("AB", tokenizer.decode(list(ids)).split("Context A:")[1].split("Context B:"), strict=True))
        assert 1800 < len(ids) < 2048 and list(ids).count(tokenizer.eos_token_id) == 2
        assert [letter for letter, text in contexts.items() if "return a - b" in text] == [correct]


def test_the_papers_released_layouts_are_read(tokenizer, tmp_path):
    tasks = save_rows(tmp_path / "t.jsonl", [{"prompt": [], "instance": task(tmp_path)}])
    pairs = save_rows(tmp_path / "p.jsonl", [{"prompt": "A or B?", "correct_answer": "B"}])
    data = loaded(tokenizer, {"tasks": [str(tasks)], "pairs": [str(pairs)]})
    assert (data.tasks[0].instance_id, data.questions.at(7, 0, both_orders=True).correct) == ("calc-1", "B")


def test_sft_imitates_accepted_turns_of_resolved_and_grounded_runs(tokenizer, tmp_path):
    scripts = {
        "good": [view(), fix(cite("o1", "a line that is not there")), fix(), bash(CHECK), submit("o4")],
        "beside-the-point": [view(), fix(cite("o1", "return scaled")), bash(CHECK), submit("o3")],
        "unresolved": [view(), submit()],
    }
    tasks = [task(make_repo(tmp_path / name, FILES), name) for name in scripts]
    with ModelServer([action for script in scripts.values() for action in script]) as server:
        evaluate(tmp_path, tasks, "--base-url", server.url, "--workers", 1)
    sources = {"runs": [str(tmp_path / "out")], "tasks": [str(tmp_path / "tasks.jsonl")]}
    data = loaded(tokenizer, sources, train={"method": "sft"}, agent={"max_steps": 9, "prompt": "bare"})
    ((ids, labels, _),) = data.examples
    assert len(+data.left_out) == 2 and all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True))
    taught = tokenizer.decode([label for label in labels if label != IGNORED]).split("<|im_end|>")
    assert [turn.split('"')[3] for turn in taught[:-1]] == ["view", "edit", "bash", "submit"]
    assert "not there" in tokenizer.decode(list(ids)) and "not there" not in "".join(taught)


def test_the_digest_that_stored_runs_resume_by_does_not_change():
    """It holds the text of Python objects, so renaming a class or a field could change it."""
    questions = SelectionQuestions([(Asked(compact([1, 2]), "A"), Asked(compact([2, 1]), "B"))], {})
    examples = [SftExample(compact([1, 2]), compact([IGNORED, 2]))]
    assert TrainingData([], [], questions, examples, Counter()).digest() == "984448719cca4c67"


@given(st.integers(1, 30), st.integers(0, 99), st.booleans())
def test_each_epoch_meets_every_pair_once(size, seed, both_orders):
    questions = SelectionQuestions([(Asked([n], "A"), Asked([n], "B")) for n in range(size)], {})
    each = 1 + both_orders
    for epoch in range(2):
        met = [questions.at(epoch * size * each + n, seed, both_orders=both_orders) for n in range(size * each)]
        assert sorted(ids[0] for ids, _ in met) == sorted([*range(size)] * each)
        assert len({(ids[0], correct) for ids, correct in met}) == size * each


def test_a_pairs_order_is_drawn_anew_each_epoch():
    questions = SelectionQuestions([(Asked([0], "A"), Asked([0], "B"))], {})
    assert 30 < Counter(questions.at(epoch, 0, both_orders=False).correct for epoch in range(100))["A"] < 70


def test_da_rl_differs_from_grpo_only_by_its_share_of_questions():
    grpo, da_rl = (
        schedule(load_recipe("smoke", None, {"train": {"method": m, "steps": 32}}), 5) for m in ("grpo", "da-rl")
    )
    assert [group.place for group in da_rl if group.kind == "question"] == [0, 1, 2, 3]
    assert [group for group in da_rl if group.kind == "task"] == grpo[:28]
