#!/usr/bin/env bash
# Usage: [PROFILE=smoke|small|paper] [SEEDS='1 2 3'] [METHODS='control ...'] [OUT=FOLDER] scripts/experiments/headline.sh DATA
#
# Compares the recipes, all from one warm start. Run it again to resume, or to add seeds or methods.
# METHODS are control, paper, scst, offpolicy, ngram and scst_equal_time. The first is the one to beat.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

# It keeps the warm start's batch size: RL's would show it fewer references than RL learns from.
control() {
  fine_tune "$1" "${RL[0]}" "${WARM_START[1]}" "${RL[2]}" --criterion cross_entropy
}

paper() {
  SEED=1 behaviour_policy autoencoder gru_autoencoder
  paper_recipe "$1" autoencoder
}

scst() {
  fine_tune "$1" "${RL[@]}" --criterion scst
}

offpolicy() {
  SEED=1 behaviour_policy behaviour gru_captioner
  fine_tune "$1" "${RL[@]}" --criterion offpolicy_scst --behaviour-path "$RUN/behaviour/checkpoint_best.pt"
}

ngram() {
  fine_tune "$1" "${RL[@]}" --criterion ngram_scst
}

# scst again, with a schedule as long as fits in the time that offpolicy's updates took.
scst_equal_time() {
  scst "scst-$SEED"
  offpolicy "offpolicy-$SEED"
  fine_tune "$1" "$(rl_length_in_time_of "offpolicy-$SEED" "scst-$SEED")" "${RL[@]:1}" --criterion scst
}

choose_methods control paper scst offpolicy ngram scst_equal_time
warm_start
for_each_seed
summarise headline
