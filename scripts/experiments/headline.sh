#!/usr/bin/env bash
# Compares the recipes, all from one warm start. Run it again to resume, or to add seeds or methods.
# METHODS picks among control, paper, scst, offpolicy, ngram and scst_equal_time. The first is the one to beat.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment transformer headline headline ${METHODS:+--variants "$METHODS"}
