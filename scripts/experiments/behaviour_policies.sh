#!/usr/bin/env bash
# The off-policy paper's Tables 1 and 2: two behaviour policies, and the targets that learn from them.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer behaviour_policies behaviour_policies
