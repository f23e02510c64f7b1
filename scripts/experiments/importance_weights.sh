#!/usr/bin/env bash
# The off-policy paper's Table 3 and Figure 2: IS, RIS and TRIS, with and without KL control.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer importance_weights importance_weights
