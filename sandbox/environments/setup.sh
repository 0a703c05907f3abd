# Functions for the set-up scripts that ctxagent writes.

warn() { printf 'ctxagent-warning: %s\n' "$*"; }

# need PROGRAM: stop unless the toolchain is there.
need() {
  command -v "$1" >/dev/null && return
  echo "The project needs $1, which was not found. Install it, or list its folder in \`sandbox.mounts\`."
  exit 127
}

# use_venv FOLDER: install into this virtual environment, with the user's index whichever tool they told of it.
use_venv() {
  [ -d "$1/bin" ] || python -I -m venv "$1" || exit
  export VIRTUAL_ENV=$1 UV_PROJECT_ENVIRONMENT=$1 UV_PYTHON=$1/bin/python PDM_PYTHON=$1/bin/python PATH=$1/bin:$PATH
  export UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy PDM_CHECK_UPDATE=false PDM_CACHE_DIR=/tmp/pdm PDM_LOG_DIR=/tmp/pdm
  export POETRY_CACHE_DIR=/tmp/poetry POETRY_VIRTUALENVS_CREATE=false POETRY_NO_INTERACTION=1
  export PIPENV_CACHE_DIR=/tmp/pipenv PIPENV_VERBOSITY=-1 PYTHON_KEYRING_BACKEND=keyring.backends.null.Keyring
  mirror=${PIP_INDEX_URL:-${UV_DEFAULT_INDEX:-$UV_INDEX_URL}}
  case $mirror in https://pypi.org/*) mirror= ;; esac
  if [ "$mirror" ]; then
    export PIP_INDEX_URL=$mirror PDM_PYPI_URL=$mirror PIPENV_PYPI_MIRROR=$mirror
    export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-$mirror}}
  fi
  if [ "$PIP_CERT" ]; then
    export SSL_CERT_FILE=${SSL_CERT_FILE:-$PIP_CERT} REQUESTS_CA_BUNDLE=${REQUESTS_CA_BUNDLE:-$PIP_CERT}
  fi
}

# python_tool PROGRAM PACKAGE...: install a tool apart from the project's packages. It stays, for `uv run` and the like.
python_tool() {
  local home=/env/tools/$1 program=$1
  shift
  [ ! -e "/env/bin/$program" ] || return 0
  python -I -m venv --without-pip "$home" &&
    python -I -m pip --python "$home/bin/python" install --quiet --no-compile -- "$@" &&
    ln -s "$home/bin/$program" /env/bin/
}

# from_mirror NAMES EXPORT...: behind a mirror, install the locked packages of the public index from that mirror.
# The lock file's own tool would ask the public hosts for them. It then finds them installed.
from_mirror() {
  local names=$1
  shift
  [ "$mirror$PIP_NO_INDEX" ] || return 0
  "$@" | sed -z 's/\\\n//g' | grep -iE "^($names)(\[.*\])?==" >/tmp/locked.txt || return 0
  pip install --no-deps -r /tmp/locked.txt
}

# try_pip ARGUMENT...: the tests may do without these, so a failure is only a warning.
try_pip() {
  pip install "$@" || warn "\`pip install $*\` failed. If the tests need it, pass your own command with --setup."
}

# try_each PACKAGE...: one package that does not install must not keep the others out.
try_each() {
  pip install -- "$@" || for package; do try_pip -- "$package"; done
}

# prefer_tree NAME FOLDER: if a copy of one of the repository's own packages is installed, put the folder in its place.
prefer_tree() {
  local found
  found=$(find "$VIRTUAL_ENV"/lib/*/site-packages -maxdepth 1 -iname "${1//-/?}-[0-9]*.dist-info" -print -quit)
  [ -z "$found" ] || grep -qs '"editable": *true' "$found/direct_url.json" || try_pip --no-deps -e "$2"
}

# node_tool PACKAGE VERSION...: install a package manager, in the first of these versions that the registry has.
node_tool() {
  local package=$1 version
  shift
  for version; do
    (cd /tmp && npm install --global --force --no-audit --no-fund "$package@$version") && return
    warn "$package $version could not be installed."
  done
  return 1
}

# yarn_registry: point Yarn, and the public addresses in its lock file, at the registry that npm uses.
yarn_registry() {
  registry=${YARN_NPM_REGISTRY_SERVER:-${YARN_REGISTRY:-$(cd /tmp && npm config get registry)}}
  registry=${registry%/}
  if [ "$1" = classic ]; then
    [ ! -f yarn.lock ] || sed -Ei "s#(resolved \"?)https?://registry\.(yarnpkg\.com|npmjs\.org)#\1$registry#" yarn.lock
    grep -qs '^ *"\?registry' .yarnrc .npmrc || export YARN_REGISTRY=$registry
    export YARN_CACHE_FOLDER=/tmp/yarn
  else
    unset YARN_REGISTRY YARN_NPM_REGISTRY # Unknown settings are errors to it.
    grep -qs '^npmRegistryServer' .yarnrc.yml || export YARN_NPM_REGISTRY_SERVER=$registry
    local host=${registry#http://}
    [ "$host" = "$registry" ] || export YARN_UNSAFE_HTTP_WHITELIST=${host%%[:/]*}
  fi
}

# cargo_mirror: commands need this setting too, since Cargo files its downloads under their registry's address.
cargo_mirror() {
  local settings=${CARGO_HOME:-$HOME/.cargo}/config.toml
  [ "$CARGO_REGISTRIES_MIRROR_INDEX" ] && ! grep -qs crates-io "$settings" || return 0
  mkdir -p "${settings%/*}"
  printf '[source.crates-io]\nreplace-with = "user"\n[source.user]\nregistry = "%s"\n' \
    "$CARGO_REGISTRIES_MIRROR_INDEX" >>"$settings"
}
