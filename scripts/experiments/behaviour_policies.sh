#!/usr/bin/env bash
# The off-policy paper's Tables 1 and 2: two behaviour policies, and the targets that learn from them.
set -euo pipefail
source "$(dirname "$0")/../lib/first_paper.sh"

use_profile
behaviour_policy attention show_attend_tell
behaviour_policy autoencoder gru_autoencoder
row attention
row autoencoder
summarise behaviour_policies --note "The auto-encoder reads a reference, so its scores are reconstruction scores."

start_ablation
untruncated is 0.5 0 attention
untruncated is 0.5 0
summarise behaviour_targets --over alpha0 --columns weight
