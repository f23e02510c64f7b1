#!/usr/bin/env bash
# Usage: scripts/quickstart.sh [DATASET_DIR] [--out RUN] [--recipe paper]
#
# From captioned photos to a Meshed-Memory Transformer that off-policy RL has improved, and its scores.
# With no dataset it uses the built-in demo scenes. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/lib/stages.sh"

DATASET='' RUN='' RECIPE=default
while (($#)); do
  case $1 in
    --out) RUN=${2:-} && [[ -n $RUN ]] && shift || fail "--out needs a folder." ;;
    --recipe) RECIPE=${2:-} && [[ $RECIPE =~ ^(default|paper)$ ]] && shift || fail "--recipe is default or paper." ;;
    -h | --help) usage && exit 0 ;;
    -*) fail "Unknown option $1. See $0 --help. For options of osct prepare, run it first with --out RUN/data." ;;
    *) [[ -z $DATASET ]] && DATASET=$1 || fail "Name one dataset, not both $DATASET and $1." ;;
  esac
  shift
done

origin=demo PROFILE=demo features=(--extractor patches)
if [[ -n $DATASET ]]; then
  [[ -e $DATASET ]] || fail "There is no dataset $DATASET. Check the path, or name none for the demo scenes."
  origin=$(realpath -- "$DATASET") PROFILE=small features=(--image-size 168)
fi
if [[ -z $RUN ]]; then
  RUN=runs/${origin##*/}
  [[ $RECIPE == default ]] || RUN+=-$RECIPE
fi
DATA=$RUN/data
open_run "$origin with the $RECIPE recipe" --out

if [[ -z $DATASET ]]; then
  DATASET=$RUN/scenes
  [[ -e $DATASET/metadata.jsonl ]] || run osct demo-data "$DATASET"
fi
[[ -e $DATA/manifest.json ]] || run osct prepare "$DATASET" --out "$DATA" "${features[@]}"
use_profile

warm_start
if [[ $RECIPE == paper ]]; then
  behaviour_policy behaviour gru_autoencoder
  first_paper offpolicy behaviour
else
  behaviour_policy behaviour gru_captioner
  fine_tune offpolicy "${RL[@]}" --criterion offpolicy_scst --behaviour-path "$RUN/behaviour/checkpoint_best.pt"
fi

generate xe
generate offpolicy
run osct score --references "$DATA" --hypotheses "$RUN"/{xe,offpolicy}/generate-test.txt --examples 4 --out "$RUN/results.json"
run osct report "$RUN" --out "$RUN/report.html"
