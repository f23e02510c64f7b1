#!/usr/bin/env bash
# Makes .venv with osct and the tested versions of all that it needs. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

# The hook is copied into the environment, and the environment breaks if its folder moves.
wanted=$({ pwd -P; cat pyproject.toml constraints.txt hook/osct_hook.*; } | cksum)
installed() { [[ -f .venv/installed && $(<.venv/installed) == "$wanted" ]]; }
installed && exit 0

supported() { "$1" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null; }
python=
for candidate in ${PYTHON:-.venv/bin/python python3 python3.12 python3.11 python3.10 python3.13}; do
  if supported "$candidate"; then
    python=$("$candidate" -c 'import os, sys; print(os.path.realpath(sys._base_executable))')
    break
  fi
done

missing=()
if [[ -z $python ]]; then
  missing+=("Python 3.10 to 3.13 (name yours with PYTHON=/path/to/python)")
else
  "$python" -c 'import venv, ensurepip' 2>/dev/null ||
    missing+=("Python's venv module (Debian and Ubuntu: apt install python3-venv)")
  [[ -f $("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    missing+=("Python's C headers, to build fairseq (Debian and Ubuntu: apt install python3-dev)")
fi
compiler=${CXX:-c++}
command -v "${compiler%% *}" >/dev/null ||
  missing+=("a C++ compiler, to build fairseq (Debian and Ubuntu: apt install g++; macOS: xcode-select --install)")
if ((${#missing[@]})); then
  printf 'osct: this machine lacks %s\n' "${missing[@]}" >&2
  exit 1
fi
command -v java >/dev/null || echo "osct: Java was not found. All will work but the METEOR score." >&2

# A second set-up waits here for the first. The lock lasts for as long as this script has the file open.
exec 9<scripts/setup.sh
"$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
installed && exit 0

# An environment's programs name its folder and its Python, so it cannot outlive a change of either.
place="$(pwd -P) $python"
[[ -f .venv/place && $(<.venv/place) == "$place" ]] || "$python" -m venv --clear .venv
echo "$place" >.venv/place

log=$PWD/.venv/setup.log
echo "Installing into .venv. The first time, this takes a few minutes. The log is $log" >&2
: >"$log"
pip() {
  local ending
  ending=$(.venv/bin/python -m pip "$@" --constraint constraints.txt 2>&1 | tee -a "$log" | tail -n 15) && return
  printf '%s\n' "$ending" "osct: error: pip $1 failed. The whole log is $log" >&2
  exit 1
}
# Later versions of pip refuse the metadata of omegaconf 2.0, which fairseq requires.
pip install pip==24.0
# fairseq and kenlm take minutes to compile, so they do it side by side, and without debugging symbols.
export CFLAGS="${CFLAGS:-} -g0" CXXFLAGS="${CXXFLAGS:-} -g0"
pip wheel --no-deps --wheel-dir .venv/wheels 'kenlm; python_version < "3.13"' &
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
pip install --no-compile fairseq
wait $!
pip install --no-compile --find-links .venv/wheels --editable '.[dev]'
# pip would do this on one core, and for hundreds of unused models. Some packages ship files that are not valid Python.
.venv/bin/python -m compileall -qq -j0 -x transformers/models .venv/lib osct_plugin >/dev/null 2>&1 || true
echo "$wanted" >.venv/installed
echo "Installed. To use it: source $(printf %q "$PWD/.venv/bin/activate")" >&2
