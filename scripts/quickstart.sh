#!/usr/bin/env bash
# Usage: scripts/quickstart.sh [DATASET_DIR] [--out RUN] [--recipe paper]
#
# Installs osct, then runs `osct train`. With no dataset, that is a Meshed-Memory Transformer
# from scratch, on the built-in demo scenes. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/lib/common.sh"

DATASET='' RUN='' RECIPE=default
while (($#)); do
  case $1 in
    --out) RUN=${2:-} && [[ -n $RUN ]] && shift || fail "--out needs a folder." ;;
    --recipe) RECIPE=${2:-} && [[ $RECIPE =~ ^(default|paper)$ ]] && shift || fail "--recipe is default or paper." ;;
    -h | --help) usage && exit 0 ;;
    -*) fail "Unknown option $1. See $0 --help. For more options, use osct train itself." ;;
    *) [[ -z $DATASET ]] && DATASET=$1 || fail "Name one dataset, not both $DATASET and $1." ;;
  esac
  shift
done
[[ -z $DATASET || -e $DATASET ]] || fail "There is no dataset $DATASET. Check the path, or name none for the demo scenes."
if [[ -z $RUN ]]; then
  RUN=runs/$([[ -z $DATASET ]] && echo demo || basename -- "$(realpath -- "$DATASET")")
  [[ $RECIPE == default ]] || RUN+=-$RECIPE
fi

install
options=(--recipe "$RECIPE")
if [[ -z $DATASET ]]; then
  DATASET=$RUN/scenes
  options+=(--model meshed_transformer --extractor patches --effort 0.06)
  [[ -e $DATASET/metadata.jsonl ]] || run osct demo-data "$DATASET"
fi
show osct train "$DATASET" --out "$RUN" "${options[@]}"
exec osct train "$DATASET" --out "$RUN" "${options[@]}"
