#!/usr/bin/env bash
# The off-policy paper's Table 4: beta, the weight of KL control.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer kl_weight kl_weight
