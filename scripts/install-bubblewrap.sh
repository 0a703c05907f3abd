#!/bin/sh
# Installs bubblewrap where it is missing. Other systems than Linux use Docker.
set -eu
[ "$(uname)" = Linux ] && ! command -v bwrap >/dev/null || exit 0

as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing bubblewrap, the sandbox."
if command -v apt-get >/dev/null; then
  $as_root apt-get update -qq && $as_root apt-get install -y -qq bubblewrap
elif command -v dnf >/dev/null; then
  $as_root dnf install -y bubblewrap
elif command -v pacman >/dev/null; then
  $as_root pacman -S --noconfirm bubblewrap
else
  echo "Install bubblewrap with your package manager, or start Docker." >&2
fi
