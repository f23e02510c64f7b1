#!/usr/bin/env bash
# Usage: scripts/benchmark.sh [--json] [--workloads W ...] [--methods M ...] [-- FAIRSEQ_FLAG ...]
#
# Times whole updates through fairseq's trainer, at the paper's model size, on the GPU if there is one.
set -euo pipefail
here=$(dirname "$0")
"$here/setup.sh"
exec "$here/../.venv/bin/python" "$here/benchmark/main.py" "$@"
