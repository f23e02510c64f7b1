#!/usr/bin/env bash
# For the language-prior paper's Tables 3 and 5: the COCO server's files for the test split, and a blind study for raters.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"

experiment att priors server_and_study --variants sc,4gram,lstm
read -r seed _ <<<"${SEEDS//,/ }"
for system in sc 4gram lstm; do
  run osct score --references "$DATA" --hypotheses "$OUT/att/$system-$seed/generate-test.txt" --metrics CIDEr \
    --coco-results "$OUT/captions_att_${system}_results.json"
done
[[ -e $OUT/study.db ]] ||
  run osct rate new "$OUT/study.db" --references "$DATA" --hypotheses "$OUT"/att/{4gram,sc}-"$seed"/generate-test.txt
echo "To ask raters: osct rate serve $(printf %q "$OUT/study.db")"
