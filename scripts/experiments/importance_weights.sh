#!/usr/bin/env bash
# The off-policy paper's Table 3 and Figure 2: IS, RIS and TRIS, with and without KL control.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
untruncated is 0.5 0
untruncated is 0.5 0.05
untruncated ris 0.5 0
untruncated ris 0.5 0.05
tris 0.95
summarise importance_weights --over alpha0 --columns weight --plot weight
