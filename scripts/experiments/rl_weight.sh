#!/usr/bin/env bash
# The off-policy paper's Table 5: alpha, the policy gradient's share of the loss.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer rl_weight rl_weight
