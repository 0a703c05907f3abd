#!/usr/bin/env bash
# Stands on PATH for a program, under its name. `$real` is the program itself, and `shim_NAME.sh` may take over.

hooks=${0%/bin/*} name=${0##*/}
others=:$PATH:
others=${others//:$hooks\/bin:/:}
others=${others#:} others=${others%:}
PATH=$others hash "$name" || exit 127
real=$(PATH=$others type -P "$name")

# Opens this call's log as `$log`. Its first line is the folder, the program and the arguments.
open_log() {
  local IFS=$'\x1f'
  local header="$PWD$IFS$*"
  log=$hooks/logs/$(date +%s%6N)-$$.$name
  printf '%s\n' "${header//$'\n'/ }" >"$log"
  export CTXAGENT_TESTS_OWNER=$name PATH=$others
}

# Ends the log with the runner's exit code $1, and exits.
close_log() {
  printf '\n{"ctxagent": "ended", "code": %d}\n' "$1" >>"$log"
  [ -n "$CTXAGENT_TESTS_KEEP_GOING" ] && exit 0
  exit "$1"
}

if [ -z "$CTXAGENT_TESTS_OWNER" ]; then
  [ -f "$hooks/shim_$name.sh" ] && . "$hooks/shim_$name.sh"
  # A Makefile or a script may have set this anew.
  [[ :$PYTHONPATH: = *:$hooks:* ]] || export PYTHONPATH=$hooks${PYTHONPATH:+:$PYTHONPATH}
fi
exec "$real" "$@"
