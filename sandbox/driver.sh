# The one long-lived process of a sandbox. Starting a sandbox for each command would cost more than the command.
#
# Request: marker NUL seconds NUL size NUL script NUL, then `size` bytes for the script's standard input.
# Reply:   NUL marker NUL, the script's output, NUL marker NUL, then its exit code or "timeout", and NUL.
#
# Whatever a script leaves running is killed, except in the sandbox of a project's services, which `keeps_processes`.

# `kill -1` below means every process in sight, which is safe only as the first process of a PID namespace.
[ $$ = 1 ] || { echo 'the sandbox shares its process namespace'; exit 1; }

trap : HUP INT QUIT TERM USR2  # Survive a command's `pkill bash`.
trap 'kill -KILL -1 2>/dev/null' USR1  # Sent by the watchdog.
exec 4>&1 2>/dev/null

perform() {
  if [ "$size" = 0 ]; then
    (eval "$script") </dev/null
  else
    head -c "$size" | { (eval "$script"); code=$?; cat >/dev/null; exit $code; }
  fi
}

exec 5<&0
while IFS= read -r -d '' marker && read -r -d '' seconds && read -r -d '' size && IFS= read -r -d '' script; do
  printf '\0%s\0' "$marker"
  # The output is opened anew each time, because a command may leave it non-blocking.
  read -r -t "$seconds" code < <(exec <&5 5<&-; perform >>/dev/fd/4 2>&1 4>&-; echo $?)
  case $? in
    0) ;;
    1) code=137 ;;
    *) code=timeout ;;
  esac
  [ "$keeps_processes" ] || while kill -KILL -1; do :; done
  printf '\0%s\0%s\0' "$marker" "$code"
done
