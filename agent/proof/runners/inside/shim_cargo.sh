# Makes `cargo test` log its JSON messages, and start each test binary and rustdoc through `rust_tests.sh`.

before=()
for word; do
  [[ $word = [+-]* ]] || break
  before+=("$word")
done

# A project that has a runner of its own, as for an emulator, keeps it.
if [[ ($word = test || $word = t) && " $* " != *" --no-run "* && " $* " != *" --target"[\ =]* && " $* " != *" --message-format"* ]] &&
  ! grep -qs '^ *runner *=' {.,/testbed}/.cargo/config{,.toml}; then
  shift $((${#before[@]} + 1))
  open_log "cargo ${before[*]}${before:+ }test" "$@"
  export CTXAGENT_TESTS_LOG=$log CTXAGENT_TESTS_RUSTDOC=${RUSTDOC:-rustdoc} RUSTDOC=$hooks/rust_tests.sh
  for libc in GNU MUSL; do
    export "CARGO_TARGET_${HOSTTYPE^^}_UNKNOWN_LINUX_${libc}_RUNNER=$hooks/rust_tests.sh --binary"
  done
  arguments=()
  for word; do
    [ "$word" = --no-fail-fast ] || arguments+=("$word")
  done
  cargo_test() {
    "$real" "${before[@]}" test --no-fail-fast --message-format=json "$@" "${arguments[@]}" >>"$log" 2>&1
  }
  broken_libraries() {
    grep '^{"reason":"compiler-message"' "$log" | grep -F '"level":"error"' | grep -cE '"kind":\["(r?lib|proc-macro|cdylib)'
  }

  cargo_test
  code=$?
  # If one target does not compile, cargo runs none. So each is tried by itself, until the library proves to be at fault.
  if [ $code != 0 ] && grep -q '^{"reason":"compiler-message".*"level":"error"' "$log" &&
    ! [[ " $* " =~ \ --(lib|bins?|tests?|examples?|bench|benches|doc)[\ =] ]]; then
    arguments=("${arguments[@]/#--all-targets/--quiet}")
    known=$(broken_libraries)
    [ "$known" = 0 ] && cargo_test --lib && known=$(broken_libraries)
    names=$("$real" metadata --no-deps --offline --format-version 1 2>/dev/null | grep -oE '"kind":\["test"\],[^{}]*"name":"[^"]*' | sed 's/.*"/--test=/' | sort -u)
    [[ " $* " = *" --all-targets "* ]] || names+=" --doc"
    known=$(broken_libraries)
    for target in --bins $names; do
      cargo_test "$target"
      [ "$(broken_libraries)" = "$known" ] || break
    done
  fi
  close_log $code
fi
