#!/usr/bin/env bash
# Compares the recipes, all from one warm start. Run it again to resume, or to add seeds or methods.
# METHODS picks among control, paper, scst, offpolicy, ngram and scst_equal_time. The first is the one to beat.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

paper() {
  behaviour_policy autoencoder gru_autoencoder
  first_paper "$1" autoencoder
}

scst() {
  fine_tune "$1" "${RL[@]}" --criterion scst
}

offpolicy() {
  behaviour_policy behaviour gru_captioner
  fine_tune "$1" "${RL[@]}" --criterion offpolicy_scst --behaviour-path "$RUN/behaviour/checkpoint_best.pt"
}

ngram() {
  fine_tune "$1" "${RL[@]}" --criterion ngram_scst
}

# scst again, with a schedule as long as fits in the time that offpolicy's updates took.
scst_equal_time() {
  local length
  scst "scst-$SEED"
  offpolicy "offpolicy-$SEED"
  length=$(awk -F '"seconds": ' -v size="${RL[0]%e}" -v unit="${RL[0]//[0-9]/}" '
    FNR == 1 { file++ }
    /"kind": "valid"/ { seconds[file] = $2 + 0 }
    END { fits = int(size * seconds[1] / seconds[2] + 0.5); print (fits ? fits : 1) unit }
  ' <(cat "$RUN/offpolicy-$SEED/history.jsonl") <(cat "$RUN/scst-$SEED/history.jsonl"))
  fine_tune "$1" "$length" "${RL[@]:1}" --criterion scst
}

choose METHODS control paper scst offpolicy ngram scst_equal_time
start_from xe meshed_transformer
for method in "${METHODS[@]}"; do
  trial "$method" "$method"
done
summarise headline --over "${METHODS[0]}" --columns repeated_trigrams minutes --plot cider
