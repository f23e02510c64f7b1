#!/usr/bin/env bash
# The first paper's Table 3 and Figure 2: IS, RIS and TRIS, with and without KL control.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
untruncated is 0.5 0
untruncated is 0.5 0.05
untruncated ris 0.5 0
untruncated ris 0.5 0.05
exact_recipe
summarise importance_weights --over control --columns weight --plot weight
