# Makes `go test` write its JSON events into the log.

if [[ $1 = test && " $* " != *" -c "* ]]; then
  shift
  open_log "go test" "$@"
  grep -rHoE --include='*_test.go' --exclude-dir={.git,node_modules} '^func (Test|Example|Fuzz)\w*' /testbed >>"$log"
  directory=()
  case $1 in
    -C) directory=("$1" "$2") && shift 2 ;;
    -C=*) directory=("$1") && shift ;;
  esac
  own=(-json -count=1 -failfast=false)
  [[ -f $hooks/go.run && " $* $GOFLAGS" != *-run[\ =]* ]] && own+=(-run "$(<"$hooks/go.run")")

  # Replaces a pattern such as ./... by the wanted packages that it covers, the first ones first.
  packages() {
    local found
    found=$("$real" list "${directory[@]}" "${tags[@]}" -e -find -f '{{.Dir}}' "$1" 2>/dev/null) && [ -n "$found" ] || found=$1
    [[ -f $hooks/go.folders && $found != "$1" ]] && found=$(grep -Fxf "$hooks/go.folders" <<<"$found")
    [ -f "$hooks/go.first" ] && grep -Fxf <(echo "$found") "$hooks/go.first"
    echo "$found"
  }
  tags=()
  [[ " $* " =~ \ --?tags[\ =]([^ ]+) ]] && tags=(-tags "${BASH_REMATCH[1]}")
  arguments=() previous= has_pattern= has_package=
  for word; do
    if [[ $word = *... && $word != -* && $previous != -coverpkg && (-f $hooks/go.folders || -f $hooks/go.first) ]]; then
      has_pattern=1
      while IFS= read -r folder; do
        [ -n "$folder" ] && arguments+=("$folder") && has_package=1
      done < <(packages "$word")
    elif [[ $word != -failfast* && $word != --failfast* ]]; then
      [[ $word = . || $word = */* ]] && has_package=1
      arguments+=("$word")
    fi
    previous=$word
  done
  [[ $has_pattern && ! $has_package ]] && close_log 0
  if [[ " $* " = *" -json "* ]]; then # Another program wants to read them too.
    "$real" test "${directory[@]}" "${own[@]}" "${arguments[@]}" 2>>"$log" | tee -a "$log"
    close_log "${PIPESTATUS[0]}"
  fi
  "$real" test "${directory[@]}" "${own[@]}" "${arguments[@]}" >>"$log" 2>&1
  close_log $?
fi
