#!/usr/bin/env bash
# Stands in for rustdoc, and with --binary starts a test binary. Either is made to print libtest's JSON events.
#
# Those need RUSTC_BOOTSTRAP. Set for cargo itself, it would change how dependencies are built.

hooks=${0%/*} log=$CTXAGENT_TESTS_LOG
json=(-Zunstable-options --format=json --report-time)
unset RUST_TEST_NOCAPTURE

if [ "$1" != --binary ]; then
  [[ -n $log && " $* " = *" --test "* ]] || exec "$CTXAGENT_TESTS_RUSTDOC" "$@"
  [ -f "$hooks/cargo.no-doctests" ] && exit 0
  CTXAGENT_TESTS_LOG= RUSTC_BOOTSTRAP=1 exec "$CTXAGENT_TESTS_RUSTDOC" "$@" --test-args "${json[*]}"
fi

program=$2
shift 2
[ -n "$log" ] || exec "$program" "$@" # A doctest, or a program that a test runs through cargo.
export CTXAGENT_TESTS_LOG=
if [ -f "$hooks/cargo.targets" ]; then
  grep -F "\"executable\":\"$program\"" "$log" | grep -qFf "$hooks/cargo.targets" || exit 0
fi
printf '\n{"ctxagent": "binary", "path": "%s"}\n' "$program"

if ! grep -qF RUST_TEST_THREADS "$program"; then
  echo '{"ctxagent": "own harness"}'
  "$program" "$@"
  code=$?
  printf '\n{"ctxagent": "exited", "code": %d}\n' $code
  exit $code
fi

arguments=() has_filter=
while [ $# -gt 0 ]; do
  case $1 in
    --format | --test-threads) [ "$1" = --format ] || arguments+=("$1" "$2"); shift ;;
    --format=* | --nocapture | --no-capture | --quiet | -q | --fail-fast | --report-time) ;;
    --skip* | --exact | [^-]*) arguments+=("$1") has_filter=1 ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
if [[ -s $hooks/cargo.names && ! $has_filter ]]; then
  mapfile -t names <"$hooks/cargo.names"
  arguments+=(--exact "${names[@]}")
fi
RUSTC_BOOTSTRAP=1 exec "$program" "${json[@]}" "${arguments[@]}"
