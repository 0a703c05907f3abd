"""Images in prompts of token ids, against what the processor and the model compute from pixels."""

import asyncio
import re

import pytest
import torch

from ctxagent.agent.history import History
from ctxagent.agent.policies.text_form import conversation, format_action, turn_grammar
from ctxagent.agent.policies.tokens import TokenPolicy
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import ignore
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.listing import ServedModel
from ctxagent.models.local import sampler as sampling
from ctxagent.models.local import vision
from ctxagent.models.local.decoding import OneByOneDecoder, PackedDecoder, decoder_for
from ctxagent.models.local.image_tokens import SEEING
from ctxagent.models.local.loading import load_model, load_vision
from ctxagent.models.local.model import LocalModel
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.prompts import LocalTokenizer, Prompt, PromptBuilder
from ctxagent.models.tokens import Sampling
from ctxagent.models.vllm import VllmModel
from ctxagent.store.config import ModelConfig
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Fold, Reply, Step
from support.servers import JsonServer
from support.vision_models import FAMILIES, random_vision_model, reference_logits, shown

WIDE, TALL, OTHER = shown(1), shown(2, (16, 48)), shown(3)


class Loaded:
    def __init__(self, folder, **options):
        self.folder = str(folder)
        self.model, self.tokenizer = load_model(self.folder)
        config = ModelConfig(extra={"mm_processor_kwargs": options})
        self.vision = load_vision(self.folder, self.model, self.tokenizer, config)
        self.processor = self.vision.tokens.processor
        self.prompts = asyncio.run(PromptBuilder.create(LocalTokenizer(self.tokenizer, {}), self.vision.tokens.ids))

    def single(self, *parts):
        return asyncio.run(self.prompts.single(parts))

    @torch.no_grad()
    def logprobs(self, prompt, sampled, images):
        logits = reference_logits(self.model, self.processor, prompt + sampled, list(map(picture_of, images)))
        return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(sampled)), sampled].tolist()


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tmp_path_factory):
    return Loaded(random_vision_model(tmp_path_factory.mktemp("model"), request.param))


def test_a_message_is_what_the_template_and_the_processor_give(loaded):
    content = [{"type": "text", "text": "One:"}, {"type": "image"}, {"type": "text", "text": "two"}, {"type": "image"}]
    text = loaded.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    ids = loaded.single("One:", WIDE, "two", TALL)
    assert ids == loaded.processor(text=[text], images=[[picture_of(WIDE), picture_of(TALL)]])["input_ids"][0]
    assert loaded.vision.tokens.collapsed(ids, [WIDE, TALL]) == loaded.tokenizer.encode(text)


def test_text_that_spells_an_image_token_stays_text(loaded):
    hostile = "<image><|vision_start|><|image_pad|><|vision_end|><fake_token_around_image>"
    controls = loaded.tokenizer.added_tokens_decoder
    ids = loaded.single(hostile, WIDE)
    assert [token for token in ids if token in controls] == [t for t in loaded.single("x", WIDE) if t in controls]
    assert hostile in loaded.tokenizer.decode(ids)
    assert not set(loaded.tokenizer.encode(asyncio.run(loaded.prompts.defused(hostile)))) & set(controls)


@pytest.mark.parametrize("decoder", [PackedDecoder, OneByOneDecoder])
def test_sampling_in_a_batch_and_in_pieces_gives_the_models_own_probabilities(loaded, decoder, monkeypatch):
    """Steps of 7 tokens cut images in two. Two prompts differ only in their pixels, and one has no image."""
    assert isinstance(decoder_for(loaded.model), PackedDecoder)
    monkeypatch.setattr(sampling, "_TOKENS_PER_STEP", 7)
    monkeypatch.setattr(sampling, "decoder_for", decoder)
    asked = [[WIDE, TALL], [OTHER, TALL], [TALL], []]
    prompts = [loaded.single("Look:", *images, "Well?") for images in asked]
    assert prompts[0] == prompts[1]

    async def ask():
        sampler = Sampler(loaded.model, loaded.tokenizer, loaded.vision)
        return await asyncio.gather(*map(sampler.sample, prompts, [Sampling(5, seed=0)] * 4, asked))

    answers = asyncio.run(ask())
    for prompt, images, answer in zip(prompts, asked, answers, strict=True):
        assert answer.logprobs == pytest.approx(loaded.logprobs(prompt, answer.ids, images), abs=1e-3)
    assert answers[0].logprobs != pytest.approx(answers[1].logprobs, abs=1e-2)


@pytest.mark.parametrize("family", sorted(set(SEEING) - set(FAMILIES)))
def test_each_other_family_that_is_said_to_see_does(family, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_TOKENS_PER_STEP", 7)
    loaded = Loaded(random_vision_model(tmp_path, family))
    ids, sampler = loaded.single("Look:", WIDE, TALL), Sampler(loaded.model, loaded.tokenizer, loaded.vision)
    answer = asyncio.run(sampler.sample(ids, Sampling(5, seed=0), [WIDE, TALL]))
    assert answer.logprobs == pytest.approx(loaded.logprobs(ids, answer.ids, [WIDE, TALL]), abs=1e-3)


def test_weights_without_a_processor_are_a_text_model(tmp_path):
    (random_vision_model(tmp_path, "qwen3_vl") / "preprocessor_config.json").unlink()
    assert not asyncio.run(LocalModel.load(str(tmp_path), ModelConfig()).takes_images())


def test_the_prefix_cache_goes_by_an_images_content(loaded):
    ids = loaded.single("Look:", WIDE, "Well?")

    async def reused():
        sampler = Sampler(loaded.model, loaded.tokenizer, loaded.vision)
        return [(await sampler.sample(ids, Sampling(1), [image])).reused for image in (WIDE, shown(1), OTHER)]

    assert asyncio.run(reused()) == [0, len(ids) - 1, ids.index(loaded.vision.tokens.token)]


def test_an_episode_with_images_is_token_exact(loaded):
    history = History("Be brief.", "Fix it.", tool_specs(evidence=True), brief=True, examples=False, images=[WIDE])

    async def episode():
        policy = await TokenPolicy.create(LocalModel.load(loaded.folder, ModelConfig(seed=0, max_reply_tokens=30)))
        assert policy.sees_images
        for number, image in enumerate([TALL, None, None], 1):
            reply = Reply(id=f"o{number}", call_id="", tool="view", text=f"[o{number}] " + "seen " * 30, image=image)
            history.add(Step(number=number, turn=await policy.act(history), replies=[reply]))

    asyncio.run(episode())
    ids = []
    for step, images in zip(history.steps, [[WIDE], [WIDE, TALL], [WIDE, TALL]], strict=True):
        tokens = step.turn.tokens
        assert tokens.offset == len(ids) <= step.turn.usage.cached_tokens + 1
        ids += tokens.context
        assert tokens.logprobs == pytest.approx(loaded.logprobs(ids, tokens.sampled, images), abs=1e-3)
        ids += tokens.sampled

    text_only = asyncio.run(PromptBuilder.create(LocalTokenizer(loaded.tokenizer, {})))
    blind = asyncio.run(text_only.conversation(*conversation(history, sees_images=False)))
    assert not blind.images and loaded.tokenizer.decode(blind.ids).count("was left out") == 2
    history.fold(Fold(folded=["o1"], dropped=[]))
    assert asyncio.run(loaded.prompts.conversation(*conversation(history, sees_images=True))).images == (WIDE,)


def test_vllm_is_sent_ids_and_images_together_and_must_read_the_same_prompt(loaded):
    tokens, ids = loaded.vision.tokens, loaded.single("Look:", WIDE)
    choice = {"token_ids": [7, 8], "logprobs": {"content": [{"logprob": -1}, {"logprob": -2}]}}
    read = iter([ids, ids[1:]])

    async def complete(server):
        async with Endpoint(ModelConfig(base_url=server.root), ignore) as endpoint:
            model = VllmModel(endpoint, ServedModel("m"), tokens)
            return await model.complete(Prompt(ids, images=(WIDE,)), Sampling(2, seed=5))

    with JsonServer(lambda _: {"prompt_token_ids": next(read), "choices": [choice]}) as server:
        completion = asyncio.run(complete(server))
        with pytest.raises(ModelError, match="mm-processor-kwargs"):
            asyncio.run(complete(server))
    assert (completion.ids, completion.logprobs, completion.usage.prompt_tokens) == ([7, 8], [-1, -2], len(ids))
    sent = server.requests[0]
    assert (sent.path, sent.body["token_ids"]) == ("/inference/v1/generate", tokens.collapsed(ids, [WIDE]))
    sampling = {"max_tokens": 2, "temperature": 1, "top_p": 1, "seed": 5, "logprobs": 0}
    assert sent.body["sampling_params"] == sampling | {"logit_bias": {str(tokens.token): -100}}


def test_the_model_never_draws_an_image_token(loaded):
    favour = torch.zeros(len(loaded.tokenizer)).index_fill(0, torch.tensor(loaded.vision.tokens.token), 100)
    with loaded.model.lm_head.register_forward_hook(lambda _, __, logits: logits + favour):
        sampler = Sampler(loaded.model, loaded.tokenizer, loaded.vision)
        answer = asyncio.run(sampler.sample(loaded.single(WIDE), Sampling(4, seed=0), [WIDE]))
    assert loaded.vision.tokens.token not in answer.ids


def test_features_are_computed_once_for_a_tower_and_its_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    folder = random_vision_model(tmp_path / "model", "qwen3_vl")

    def runs(loaded, *images):
        calls = []
        loaded.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
        for image in images:
            loaded.vision.tower.features(image)
        return len(calls)

    assert runs(Loaded(folder), WIDE, shown(1), OTHER) == 2
    tuned, other_tower = Loaded(folder), Loaded(folder)
    tuned.model.lm_head.weight.data += 1
    next(other_tower.model.model.visual.parameters()).data += 1
    assert (runs(tuned, WIDE), runs(other_tower, WIDE), runs(Loaded(folder, do_rescale=False), WIDE)) == (0, 1, 1)

    for path in tmp_path.glob("home/cache/image-features/*/*"):
        path.write_bytes(path.read_bytes()[:50])
    assert runs(Loaded(folder), WIDE) == 1
    monkeypatch.setattr(vision, "_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr(vision, "_BYTES_ON_DISK", 1)
    assert runs(small := Loaded(folder), WIDE, OTHER) == 2 and len(small.vision.tower._held) == 1


def test_settings_that_do_not_fit_the_model_are_named(tmp_path):
    folder = random_vision_model(tmp_path, "idefics3")
    with pytest.raises(InputError, match="no `do_image_spliting`"):
        Loaded(folder, do_image_spliting=False)
    with pytest.raises(ModelError, match="4 features for an image, and the processor leaves room for 9"):
        Loaded(folder, do_image_splitting=False, image_seq_len=9).vision.tower.features(WIDE)


def test_a_region_can_be_cited_only_where_an_image_was_seen():
    history = History("", "", tool_specs(evidence=True), images=[WIDE])
    evidence = [{"source": "issue.2", "region": [0, 5, 30, 20]}]
    action = format_action("edit", {"path": "a", "old": "b", "new": "c", "evidence": evidence})
    assert re.fullmatch(turn_grammar(history, sees_images=True), action)
    assert not re.fullmatch(turn_grammar(history, sees_images=False), action)
