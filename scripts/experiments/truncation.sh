#!/usr/bin/env bash
# The off-policy paper's Table 6: c, the floor of TRIS.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
for c in 0.96 0.95 0.85; do
  tris $c
done
summarise truncation --over alpha0 --columns weight
