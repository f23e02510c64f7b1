# What the quickstart and the experiments both use.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

fail() {
  echo "osct: error: $*" >&2
  exit 2
}

# Prints the comment at the top of the script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# Prints a command as it could be typed.
show() {
  printf '\n$%s\n' "$(printf ' %q' "$@")" >&2
}

run() {
  show "$@"
  "$@"
}

# Sets up, and leaves osct no more than GPUS of the machine's GPUs.
install() {
  "$ROOT/scripts/setup.sh"
  export PATH="$ROOT/.venv/bin:$PATH"
  if ((${GPUS:-0} > 0)); then
    CUDA_VISIBLE_DEVICES=$(cut -d, -f "1-$GPUS" <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((GPUS - 1)))}")
    export CUDA_VISIBLE_DEVICES
  fi
}
