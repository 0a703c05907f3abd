# Logs ctest's progress lines, with nothing of the tests' own output between them. That follows, behind "| ".

if ! [[ " $* " =~ \ (--version|--help|-N|--show-only[^ ]*|--print-labels|-S|--build-and-test)\  ]]; then
  open_log ctest "$@"
  unset CTEST_OUTPUT_ON_FAILURE CTEST_PROGRESS_OUTPUT CLICOLOR_FORCE
  arguments=()
  for word; do
    case $word in
      -V | -VV | --verbose | --extra-verbose | --output-on-failure | --stop-on-failure | -Q | --quiet | --progress) ;;
      *) arguments+=("$word") ;;
    esac
  done
  if [[ -f $hooks/ctest.names ]] && ! [[ " $* " =~ \ (-R|--tests-regex|--preset|-U|--union|-I|--no-tests) ]]; then
    arguments+=(-R "$(<"$hooks/ctest.names")")
  fi
  "$real" "${arguments[@]}" >>"$log" 2>&1
  code=$?
  if [ $code != 0 ]; then
    build=$(sed -n '/^Test project /{s///p;q}' "$log")
    sed 's/^/| /' "$build/Testing/Temporary/LastTest.log" >>"$log" 2>/dev/null
  fi
  close_log $code
fi
