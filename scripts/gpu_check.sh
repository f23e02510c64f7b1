#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [--no-benchmark]
#
# Checks osct on this machine's first GPU, and prints a table to paste into a bug report. Its checks download nothing.
# PYTHON names an interpreter that has osct installed. Without it, .venv is set up and used.
set -euo pipefail
here=$(dirname "$0")
[[ -n ${PYTHON:-} ]] || "$here/setup.sh"
exec "${PYTHON:-$here/../.venv/bin/python}" "$here/benchmark/gpu_check.py" "$@"
