#!/usr/bin/env bash
# The language-prior paper's Tables 2 and 4 and Appendix A: ED and Att under each prior, with stripped scores and novelty.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment ed priors priors_ed --model show_tell
experiment att priors priors_att
