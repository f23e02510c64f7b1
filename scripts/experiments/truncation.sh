#!/usr/bin/env bash
# The off-policy paper's Table 6: c, the floor of TRIS.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer truncation truncation
