"""Checks on runs of real models."""

TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


def prompts_of(trajectory):
    """Each turn's prompt ids, rebuilt from the trajectory alone."""
    sequence, prompts = [], []
    for step in trajectory.steps:
        tokens = step.turn.tokens
        prompts.append(sequence[: tokens.offset] + tokens.context)
        sequence = prompts[-1] + tokens.sampled
    return prompts


def assert_token_exact(trajectory):
    turns, prompts = [step.turn for step in trajectory.steps], prompts_of(trajectory)
    for turn, prompt in zip(turns, prompts, strict=True):
        assert len(prompt) == turn.usage.prompt_tokens
        assert len(turn.tokens.sampled) == len(turn.tokens.logprobs) == turn.usage.completion_tokens
        assert turn.cut_short or turn.form == "tools" or turn.calls[0].name in ("bash", "view", "edit", "submit")
    for earlier, turn, later in zip(prompts, turns, prompts[1:], strict=False):
        assert later[: len(earlier) + len(turn.tokens.sampled)] == earlier + turn.tokens.sampled


def random_model(folder, **settings):
    """A real architecture and tokenizer with a few random layers: quick to train, and lost for words."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(TINY_MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes | heads | tokens | settings, initializer_range=0.2)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
