#!/usr/bin/env bash
# The first paper's Table 6: c, the floor of TRIS. The row "paper" has c = 0.95.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

start_ablation
trial tris_c0.96 first_paper autoencoder truncate_at=0.96
exact_recipe
trial tris_c0.85 first_paper autoencoder truncate_at=0.85
summarise truncation --over control --columns weight
