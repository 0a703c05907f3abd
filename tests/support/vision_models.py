"""Real vision-language architectures and processors, with a few random layers and a tokenizer of single bytes."""

import json
import random

import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ctxagent.store.images import to_record

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl")

_CONTROLS = ["<|im_start|>", "<|im_end|>", "<|pad|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_CONTROLS += ["<|video_pad|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_CONTROLS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "<|im_end|>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1]},
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR_ATTENTION |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def noise(seed, size=(40, 24)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def shown(seed, size=(40, 24)):
    return to_record(noise(seed, size))


def byte_tokenizer(marker):
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠA", "ĠB"]
    core = Tokenizer(models.BPE({text: n for n, text in enumerate(spellings)}, [("Ġ", "A"), ("Ġ", "B")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(_CONTROLS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>")
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    return tokenizer


def random_vision_model(folder, family, width=32):
    """Idefics3 cuts an image into tiles. The Qwens number its rows and columns, and Qwen3 adds deeper features."""
    is_qwen = family != "idefics3"
    tokenizer = byte_tokenizer("<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>")
    token = tokenizer.convert_tokens_to_ids
    text = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": width // 2, "initializer_range": 0.2}
    text |= {"vocab_size": len(tokenizer), "eos_token_id": token("<|im_end|>"), "pad_token_id": token("<|pad|>")}
    text |= {"bos_token_id": None}
    tower = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
    if is_qwen:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": width}
        tower |= _TOWERS.get(family, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16})
        text |= _EXPERTS if family.endswith("moe") else {}
        text |= _LINEAR_ATTENTION if family.startswith("qwen3_5") else {}
        marks = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
        own = {f"{name}_token_id": token(spelling) for name, spelling in marks.items()}
        pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        pixels |= {"size": {"shortest_edge": 64, "longest_edge": 1024}}
    else:
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": width // 2}
        own = {"image_token_id": token("<image>"), "scale_factor": 2, "pad_token_id": token("<|pad|>")}
        pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": width}}
        pixels |= {"max_image_size": {"longest_edge": width // 2}}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, **own, initializer_range=0.2, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    if not is_qwen:
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": (width // 16) ** 2}))
    return folder


def reference_logits(model, processor, ids, pictures):
    """As the model's makers would compute them: from pixels, with the model's own positions."""
    pixels = dict(processor.image_processor([pictures], return_tensors="pt")) if pictures else {}
    row = torch.tensor([ids])
    if "image_grid_thw" in pixels:
        pixels["mm_token_type_ids"] = (row == model.config.image_token_id).int()
    return model(input_ids=row, **pixels).logits[0]
