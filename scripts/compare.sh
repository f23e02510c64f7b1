#!/usr/bin/env bash
# Usage: scripts/compare.sh [DATASET_DIR] [--out RUN] [--recipe paper]
#
# After quickstart.sh with the same arguments, trains what its RL should be judged against, from the same
# warm start and for as many updates: more cross-entropy (the control), and on-policy scst.
set -euo pipefail
source "$(dirname "$0")/lib/stages.sh"
start "$@"
[[ -e $RUN/offpolicy/finished ]] || fail "$RUN holds no finished run. First run quickstart.sh with these arguments."

# The control keeps the warm start's batch size: RL's would show it fewer references than RL draws samples.
fine_tune control "${RL[0]}" "${WARM_START[1]}" "${RL[2]}" --criterion cross_entropy
fine_tune scst "${RL[@]}" --criterion scst

report comparison.json xe control scst offpolicy
