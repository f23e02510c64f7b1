#!/usr/bin/env bash
# The language-prior paper's Figure 2: CIDEr over training, with one sample, the best of 10, and the 4-gram prior too.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment ed convergence convergence_ed --model show_tell
experiment att convergence convergence_att
