"""The share of prompt tokens that came from the server's prefix cache, from each run's tenth turn on.

    python benchmarks/prefix_cache.py RUN_DIR...

vLLM reports cached tokens only if it was started with --enable-prompt-tokens-details.
"""

import sys

from ctxagent.store import read_trajectory

FIRST_TURN = 10


def main() -> None:
    for folder in sys.argv[1:]:
        usages = [step.turn.usage for step in read_trajectory(folder).steps[FIRST_TURN - 1 :]]
        if not usages:
            print(f"{folder}: fewer than {FIRST_TURN} turns")
            continue
        overall = sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)
        shares = [usage.cached_tokens / usage.prompt_tokens for usage in usages]
        print(f"{folder}: {overall:.1%} over {len(usages)} turns, each from {min(shares):.1%} to {max(shares):.1%}")


if __name__ == "__main__":
    main()
