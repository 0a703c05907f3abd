# Adds our reporter to `node --test`, and restores the hooks if a script has replaced NODE_OPTIONS.

[[ $NODE_OPTIONS = *$hooks/node_hooks.cjs* ]] || export NODE_OPTIONS="--require $hooks/node_hooks.cjs $NODE_OPTIONS"

if [[ ($1 = -* || $1 = */tsx) && " $* " = *" --test "* ]] && NODE_OPTIONS= "$real" --test-reporter=tap --version &>/dev/null; then
  open_log node "$@"
  arguments=()
  while [ $# -gt 0 ]; do
    case $1 in
      --test-reporter | --test-reporter-destination) shift ;;
      --test-reporter=* | --test-reporter-destination=* | --watch | --test-bail) ;;
      --test)
        arguments+=(--test --test-reporter=spec --test-reporter-destination=stdout)
        arguments+=(--test-reporter="$hooks/node_reporter.cjs" --test-reporter-destination=stdout)
        ;;
      *) arguments+=("$1") ;;
    esac
    shift
  done
  CTXAGENT_TESTS_LOG=$log "$real" "${arguments[@]}"
  close_log $?
fi
