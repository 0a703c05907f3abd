# Sourced before the test command, to hook into every runner that it may reach. $1 is this folder.
# With $2, a runner that logs its failures exits with 0.
#
# The first runner to start sets CTXAGENT_TESTS_OWNER, so that a runner which one of its tests starts logs nothing.

export CTXAGENT_TESTS=$1 CTXAGENT_TESTS_KEEP_GOING=${2-}
export PYTHONPATH=$1${PYTHONPATH:+:$PYTHONPATH}
export NODE_OPTIONS="--require $1/node_hooks.cjs${NODE_OPTIONS:+ $NODE_OPTIONS}"

# A stand-in for a program that is not installed would mislead a script that looks for it.
missing=()
for shim in "$1"/bin/*; do
  hash "${shim##*/}" 2>/dev/null || missing+=("$shim")
done
[ ${#missing[@]} = 0 ] || rm -f "${missing[@]}"
export PATH=$1/bin:$PATH
