#!/bin/sh
# The ContextRL paper's twelve visual benchmarks, through lmms-eval 0.7.3, against a served model.
# Run it again to resume. docs/guides/paper.md lists the keys that the judges need.
set -eu

usage="usage: visual-benchmarks.sh BASE_URL MODEL OUT [lmms-eval options]"
url=${1:?$usage} model=${2:?$usage} out=${3:?$usage}
shift 3

by_rule="mathvision_test mmmu_pro_standard mmmu_val vstar_bench mmstar blink scienceqa_img mmerealworld_lite"
by_judge="mathvista_testmini_cot mathverse_testmini olympiadbench_OE_MM_physics_en_COMP"
command -v lmms-eval >/dev/null || { echo "lmms-eval is not on PATH. Run: pip install lmms-eval==0.7.3" >&2; exit 2; }

# lmms-eval scores a failure of its judge as a wrong answer, so a task whose judge has no key is not started.
missing_key() {
  case " $by_judge " in *" $1 "*) [ -n "${OPENAI_API_KEY:-}" ] || echo OPENAI_API_KEY ;; esac
  case $1 in phyx_mc) [ -n "${Deepseek_API:-}" ] || echo Deepseek_API ;; esac
}

# It also exits 0 after an error, and scores a failed request as a wrong answer.
is_done() {
  find "$1" -name '*_results.json' 2>/dev/null | grep -q . && ! grep -rq LMMS_EVAL_REQUEST_FAILED "$1"
}

status=0
for task in ${TASKS:-$by_rule $by_judge phyx_mc}; do
  is_done "$out/$task" && continue
  if key=$(missing_key "$task") && [ -n "$key" ]; then
    echo "Left out $task: its judge needs $key." >&2
    status=1
    continue
  fi
  # Some tasks build a judge's client that they never call, and it wants a key.
  OPENAI_API_KEY=${OPENAI_API_KEY:-none} lmms-eval --model openai --tasks "$task" \
    --model_args "model=$model,base_url=$url,api_key=${POLICY_API_KEY:-none}" \
    --log_samples --output_path "$out/$task.$$" "$@" || true
  if is_done "$out/$task.$$"; then
    mv "$out/$task.$$" "$out/$task"
  else
    echo "$task did not finish, or some of its requests failed. See the log above." >&2
    status=1
  fi
done
exit $status
