"""The first thing to run on a GPU: does the `gpu` preset train there, how fast, and in how much memory?

    python benchmarks/gpu_check.py [--tiny] [--only-training] [--tasks N] [--out DIR]

The first part needs no download and no sandbox. It builds a random model of the default's architecture and size, and
takes ContextRL steps on recorded rollouts, repeated to the preset's full length. It exits with 1 if the peak of memory
is above the estimate that `train` and `nightly` go by. `--tiny` runs it on a CPU in seconds.

The second part needs vLLM, Docker, the `baseline` extra and the default model's weights, and takes hours. On the same
tasks of SWE-bench Verified, it compares native calls with the text form, and the gate with mini-swe-agent.
"""

import argparse
import asyncio
import importlib.util
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
import transformers
from scripted import CTXAGENT
from tool_forms import compare_forms, evaluate

from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import Notice
from ctxagent.models.local.loading import frozen_dtype, has_gpu
from ctxagent.models.serving import managed
from ctxagent.sandbox.backends import open_backend
from ctxagent.store.config import Config, SandboxConfig
from ctxagent.store.training import read_metrics
from ctxagent.store.trajectory import Tokens
from ctxagent.training.data.questions import Asked, SelectionQuestions
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.memory import estimate_memory
from ctxagent.training.model import with_new_adapter
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.reward import Reward
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.rl.trainer import ContextRLTrainer, SelectionTerm
from ctxagent.training.starting_model import StartingModel

# The turns that granite-4.0-350m sampled on two practice tasks, as `Tokens` records.
RECORDED = Path(__file__).with_name("recorded_turns.jsonl")
STEPS, ROLLOUTS, TINY_TOKENS = 3, 2, 1024
TINY_TEXT = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
TINY_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY_TEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TINY_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def random_start(*, tiny: bool) -> StartingModel:
    """The defaults of transformers' Qwen3.5 text model are those of the 9B size."""
    text = transformers.Qwen3_5TextConfig(**TINY_TEXT if tiny else {}, max_position_embeddings=262_144)
    vision = {"out_hidden_size": text.hidden_size, **(TINY_VISION if tiny else {})}
    config = transformers.Qwen3_5Config(text_config=text.to_dict(), vision_config=vision)
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    return StartingModel("a random Qwen3.5", None, config, tokenizer)


def repeated_turns(first: int, tokens: int, vocabulary: int) -> Iterator[Tokens]:
    """Go through the recorded turns again and again, until exactly `tokens` are there."""
    recorded = [Tokens.model_validate_json(line) for line in RECORDED.read_text().splitlines()]
    length = 0
    for turn in itertools.islice(itertools.cycle(recorded), first, None):
        sampled = [token % vocabulary for token in turn.sampled[: tokens - length]]
        context = [token % vocabulary for token in turn.context[: tokens - length - len(sampled)]]
        yield Tokens(offset=length, context=context, sampled=sampled, logprobs=turn.logprobs[: len(sampled)])
        if (length := length + len(context) + len(sampled)) == tokens:
            return


def check_training(*, tiny: bool) -> bool:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in a training process.
    settings: dict[str, dict[str, Any]] = {
        "train": {"steps": STEPS, "save_steps": 10_000, **({"max_tokens": TINY_TOKENS} if tiny else {})},
        "rollouts": {"sampler": "local", "tasks": 1, "group": ROLLOUTS},
        "selection": {"pairs": 1},
    }
    recipe, start = load_recipe("gpu", None, settings), random_start(tiny=tiny)
    tokens, vocabulary = recipe.train.max_tokens, start.config.text_config.vocab_size
    estimate = estimate_memory(recipe, start)
    print(f"Training {start.name} on {estimate.device}, {tokens:,} tokens a sequence.", flush=True)
    with torch.device("cuda" if has_gpu() else "cpu"):
        model = transformers.Qwen3_5ForConditionalGeneration._from_config(start.config, dtype=frozen_dtype())
    rollouts = [Rollout.from_turns([*repeated_turns(n, tokens, vocabulary)], Reward(n, {})) for n in range(ROLLOUTS)]
    questions = SelectionQuestions([(Asked(rollouts[0].ids, "A"),)], {"A": [32], "B": [33]})
    with tempfile.TemporaryDirectory() as folder:
        term, model = SelectionTerm(questions, recipe.selection, 0), with_new_adapter(model, recipe.lora)
        run = TrainingFolder(Path(folder))
        trainer = ContextRLTrainer(model, start.tokenizer, recipe, run, lambda *_: rollouts, term)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        steps = read_metrics(Path(folder))
    norms = {name: min(step.values[f"grad_norm/{name}"] for step in steps) for name in ("policy", "selection")}
    seconds = statistics.median(step.seconds for step in steps[1:])  # The first step compiles kernels.
    print(f"Speed: {(ROLLOUTS + 1) * tokens / seconds:,.0f} tokens a second, the median of {STEPS - 1} steps.")
    print(f"Least gradient norms: {norms['policy']:.2g} from the rollouts, {norms['selection']:.2g} from the pair.")
    peak = torch.cuda.max_memory_reserved() if has_gpu() else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    note = "" if has_gpu() else " On a CPU the peak includes Python and its libraries."
    print(f"Memory: a peak of {peak / 2**30:.1f} GB, against an estimate of {estimate.needed:.1f} GB.{note}")
    return all(norms.values()) and (tiny or not has_gpu() or peak / 2**30 <= estimate.needed)


def missing_for_solving() -> list[str]:
    try:
        open_backend(SandboxConfig(kind="docker")).close()
        has_docker = True
    except CtxagentError:
        has_docker = False
    weights = huggingface_hub.try_to_load_from_cache(managed.DEFAULT_GPU_MODEL, "config.json")
    present = {
        "vLLM": managed.vllm_program(),
        "Docker": has_docker,
        "the `baseline` extra": importlib.util.find_spec("minisweagent"),
        f"the weights (`hf download {managed.DEFAULT_GPU_MODEL}`)": isinstance(weights, str),
    }
    return [name for name, is_there in present.items() if not is_there]


async def check_solving(out: Path, options: list[str], config: Config) -> None:
    def show(notice: Notice) -> None:
        if not notice.transient:
            print(notice.text, flush=True)

    async with managed.managed_server(config, show) as (server, _):
        os.environ |= {"CTXAGENT_MODEL_BASE_URL": server.base_url, "CTXAGENT_MODEL_API_KEY": server.api_key}
        options = [*options, "--model", server.model]
        await asyncio.to_thread(compare_forms, out, options)
        await asyncio.to_thread(evaluate, out / "mini", [*options, "--harness", "mini"])
    subprocess.run([CTXAGENT, "eval", "compare", out / "mini", out / "tools"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only-training", action="store_true")
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
    options = parser.parse_args()
    if not (options.tiny or has_gpu()):
        sys.exit("There is no GPU. Pass --tiny to try this script on the CPU.")
    if options.tiny or options.only_training:
        sys.exit(0 if check_training(tiny=options.tiny) else "The check failed. See the figures above.")
    # In a process of its own, so that all of its memory is free again for vLLM.
    if failure := subprocess.run([sys.executable, __file__, "--only-training"]).returncode:
        sys.exit(failure)
    if missing := missing_for_solving():
        print(f"The comparisons were not run. They need {', '.join(missing)}.")
    else:
        asyncio.run(check_solving(options.out, ["--limit", str(options.tasks)], Config()))


if __name__ == "__main__":
    try:
        main()
    except CtxagentError as error:
        sys.exit(str(error))
