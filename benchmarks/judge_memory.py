"""The peak memory of one LOGO step against length, beside the same loss with logits for every token.

python benchmarks/judge_memory.py [--lengths 1024 4096 16384] [--vocabulary 151936]

The model is one narrow random layer under a vocabulary of real size, so the logits are what shows. On a CPU each
step runs in a process of its own, and the figure is how far its resident memory rose.
"""

import argparse
import multiprocessing
import resource

import torch
import transformers

from ctxagent.training.judge.examples import TokenSequence
from ctxagent.training.judge.trainer import Inputs, collate, mean_logprobs
from ctxagent.training.losses import logo_loss

JUDGEMENT_TOKENS = 128
LINES = 3
GB = 1 << 30


def with_all_logits(model: transformers.PreTrainedModel, inputs: Inputs) -> torch.Tensor:
    labels = inputs["shift_labels"]
    logits = model(input_ids=inputs["input_ids"], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return -losses.view_as(labels).sum(1) / JUDGEMENT_TOKENS


def peak() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def step(tokens: int, vocabulary: int, all_logits: bool) -> tuple[float, float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes)).to(device)
    prompt = torch.randint(vocabulary, (tokens - JUDGEMENT_TOKENS,)).tolist()
    example = [TokenSequence(prompt, torch.randint(vocabulary, (JUDGEMENT_TOKENS,)).tolist()) for _ in range(LINES)]
    inputs, before = {name: values.to(device) for name, values in collate(example).items()}, peak()
    means = (with_all_logits if all_logits else mean_logprobs)(model, inputs)
    loss = logo_loss(means[:1], means[None, 1:])
    loss.backward()
    return (peak() - before) / GB, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 512, 1024, 4096, 16384, 32768])
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--most-gb", type=float, default=6, help="The peer is left out where it would need more.")
    options = parser.parse_args()
    assert transformers.LlamaForCausalLM  # Imported once, before the forks.
    start = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    with start.Pool(1, maxtasksperchild=1) as pool:
        for tokens in options.lengths:
            ours, loss = pool.apply(step, (tokens, options.vocabulary, False))
            logits = LINES * tokens * options.vocabulary * 4 / GB
            peer = f"not run: its logits alone take {logits:.0f} GB"
            if 3 * logits <= options.most_gb:
                theirs, same_loss = pool.apply(step, (tokens, options.vocabulary, True))
                assert abs(loss - same_loss) < 1e-4
                peer = f"{theirs:.2f} GB, {theirs / ours:.1f} times as much"
            print(f"{tokens:>7} tokens: {ours:.2f} GB. With all logits: {peer}", flush=True)


if __name__ == "__main__":
    main()
