#!/usr/bin/env bash
# The off-policy paper's Table 8: its recipe on ConvCap. The features stay frozen, and the warm start uses Adam.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment convcap convcap convcap
