#!/usr/bin/env bash
# The off-policy paper's Table 4: beta, the weight of KL control.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
for beta in 0.2 0.1 0.05; do
  untruncated ris 1 $beta
done
summarise kl_weight --over alpha0 --columns weight
