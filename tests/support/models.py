"""Checks on runs of real models."""

from ctxagent.agent.policies.text_form import parse_calls

TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        assert turn.cut_short or parse_calls(turn.text)[0].name in ("bash", "view", "edit", "submit")
    for earlier, turn, later in zip(prompts, turns, prompts[1:], strict=False):
        assert later[: len(earlier) + len(turn.tokens.sampled)] == earlier + turn.tokens.sampled
