#!/usr/bin/env bash
# Times offpolicy_scst against scst, on a target with the paper's three decoder layers. It is meant for long texts.
# The behaviour policy's own training counts in its time. Only the validation split is used.
set -euo pipefail
source "$(dirname "$0")/../lib/experiment.sh"
[[ $PROFILE =~ ^(smoke|small)$ ]] || fail "The race's schedules are for the small model. Give PROFILE=small."
use_profile
DEEP=(--arch "meshed_transformer$SIZE" --decoder-layers 3)

# paced NAME UPDATES VALIDATIONS BATCH_SIZE RATE FLAG...: on the schedule of osct train.
paced() {
  local updates=$2
  [[ $PROFILE == small ]] || updates=$(($2 / 20))
  stage "$1" "$4" fairseq-train "$DATA" "${PLUGIN[@]}" "${@:6}" --seed "$SEED" \
    --optimizer adam --adam-betas 0.9,0.98 --clip-norm 1 --lr "$5" --lr-scheduler linear_to_end \
    --max-update "$updates" --validations "$3" \
    --best-checkpoint-metric cider --maximize-best-checkpoint-metric --batch-size-valid 100 \
    --save-dir "$RUN/$1" --no-epoch-checkpoints --keep-interval-updates 1 --log-format simple --num-workers 0
}

# At the one-layer model's rate, three layers do not learn.
first=(--criterion cross_entropy --repetition "$REPETITION" --dropout 0)
paced race_xe 1500 2 16 8e-4 "${DEEP[@]}" "${first[@]}" --weight-decay 0.1
paced race_behaviour 900 1 16 4e-3 --arch "gru_captioner$SIZE" "${first[@]}"

rl=(10 2e-4 "${DEEP[@]}" --samples 32 --extremes 4 --finetune-from-model "$RUN/race_xe/checkpoint_best.pt")
for SEED in $SEEDS; do
  paced "race_scst-$SEED" 200 4 "${rl[@]}" --criterion scst
  paced "race_offpolicy-$SEED" 250 3 "${rl[@]}" --criterion offpolicy_scst \
    --behaviour-path "$RUN/race_behaviour/checkpoint_best.pt"
done
run python "$ROOT/scripts/lib/race.py" "$RUN"
