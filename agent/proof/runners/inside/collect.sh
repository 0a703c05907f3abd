# Prints each log after a line with the marker $2 and the runner's name. $1 is this folder.

for log in "$1"/logs/*; do
  [ -f "$log" ] && printf '\n%s %s\n' "$2" "${log##*.}" && cat "$log"
done
