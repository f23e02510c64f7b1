#!/usr/bin/env bash
# For the language-prior paper's Tables 3 and 5: the COCO server's files for the test split, and a blind study for raters.
set -euo pipefail
source "$(dirname "$0")/../lib/second_paper.sh"

start_model att
unconstrained sc 1
ngram_prior 4
lstm_prior

read -r seed _ <<<"$SEEDS"
for system in att_sc att_4gram att_lstm; do
  run osct score --references "$DATA" --hypotheses "$RUN/$system-$seed/generate-test.txt" --metrics CIDEr \
    --coco-results "$RUN/captions_${system}_results.json"
done
[[ -e $RUN/study.db ]] ||
  run osct rate new "$RUN/study.db" --references "$DATA" --hypotheses "$RUN"/{att_4gram,att_sc}-"$seed"/generate-test.txt
summarise server_and_study --over att_sc --stripped \
  --note "These are our scores, not the server's. To ask raters: osct rate serve $(printf %q "$RUN/study.db")"
