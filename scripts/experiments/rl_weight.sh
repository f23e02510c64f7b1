#!/usr/bin/env bash
# The off-policy paper's Table 5: alpha, the policy gradient's share of the loss.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
for alpha in 0.2 0.5 0.8 1; do
  untruncated ris $alpha 0.05
done
summarise rl_weight --over alpha0 --columns weight
