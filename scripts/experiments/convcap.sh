#!/usr/bin/env bash
# The off-policy paper's Table 8: its recipe on ConvCap. The features stay frozen, and the warm start uses Adam.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

start_from convcap convcap
behaviour_policy autoencoder gru_autoencoder
trial convcap_control control
trial convcap_paper first_paper autoencoder
summarise convcap --over convcap_control --columns weight
