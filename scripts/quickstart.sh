#!/usr/bin/env bash
# Usage: scripts/quickstart.sh [DATASET_DIR] [--out RUN] [--recipe paper]
#
# From captioned photos to a Meshed-Memory Transformer that off-policy RL has improved, and its scores.
# With no dataset it uses the built-in demo scenes. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/lib/stages.sh"
start "$@"

if [[ -z $DATASET ]]; then
  DATASET=$RUN/scenes
  [[ -e $DATASET/metadata.jsonl ]] || run osct demo-data "$DATASET"
fi
[[ -e $RUN/data/manifest.json ]] || run osct prepare "$DATASET" --out "$RUN/data" "${FEATURES[@]}"

train xe "${WARM_START[@]}" --arch $TARGET --criterion cross_entropy --weight-decay 0.1

if [[ $RECIPE == paper ]]; then
  train behaviour "${BEHAVIOUR[@]}" --arch gru_autoencoder_small --criterion cross_entropy
  # The config is the paper's. Only the model's size and the most updates are the quickstart's.
  stage offpolicy 20 fairseq-hydra-train --config-dir "$ROOT/configs" --config-name offpolicy_paper \
    "task.data='$RUN/data'" "model._name=$TARGET" "optimization.max_update=${RL[0]}" \
    "checkpoint.finetune_from_model='$RUN/xe/checkpoint_best.pt'" "checkpoint.save_dir='$RUN/offpolicy'" \
    "criterion.behaviour_path='$RUN/behaviour/checkpoint_best.pt'" \
    "hydra.job_logging.handlers.file.filename='$RUN/offpolicy/hydra.log'" dataset.num_workers=0
else
  train behaviour "${BEHAVIOUR[@]}" --arch gru_captioner_small --criterion cross_entropy
  fine_tune offpolicy "${RL[@]}" --criterion offpolicy_scst --behaviour-path "$RUN/behaviour/checkpoint_best.pt"
fi

report results.json xe offpolicy
