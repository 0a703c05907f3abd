#!/bin/sh
# ContextRL's agent experiment: each method with each seed, scored on SWE-bench Verified and Lite.
# It needs four 80 GB GPUs, Docker, and `pip install ".[train-gpu]"`. Run it again to resume.
set -eu

backbone=${1:?"usage: reproduce.sh qwen|klear [OUT]"}
out=${2:-paper-$backbone}
here=$(dirname "$0")

hf download xupy21/ContextRL_Agentic --repo-type dataset --local-dir "$out/data"
released() {
  find "$out/data" -name "$1" | grep -m 1 . || { echo "The released data has no $1." >&2; exit 2; }
}
gym=$(released swe_gym_train.parquet)
pairs=$(released eval_prompts.jsonl)

case $backbone in
  qwen) set -- --tasks "$gym" ;;
  klear)
    smith=$(released swe_smith_train.parquet)
    set -- --tasks "$gym" --tasks "$smith" --model Kwai-Klear/Klear-AgentForge-8B-SFT --set selection.weight=0.005
    ;;
  *) echo "The backbone is qwen or klear." >&2; exit 2 ;;
esac

for seed in ${SEEDS:-0 1 2}; do
  for method in ${METHODS:-grpo contextrl da-sft da-rl}; do
    run=$out/$method-$seed
    ctxagent train --preset paper --method "$method" --seed "$seed" --pairs "$pairs" "$@" --out "$run"
    for tasks in verified lite; do
      ctxagent eval swebench --tasks $tasks --model "$run" --config "$here/evaluation.toml" --workers 32 \
        --out "$run-$tasks"
    done
  done
  for tasks in verified lite; do
    if [ -d "$out/grpo-$seed-$tasks" ] && [ -d "$out/contextrl-$seed-$tasks" ]; then
      ctxagent eval compare "$out/grpo-$seed-$tasks" "$out/contextrl-$seed-$tasks"
    fi
  done
done
