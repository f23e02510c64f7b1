# The settings and stages that quickstart.sh and compare.sh share. Source it, then call `start "$@"`.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PLUGIN=(--user-dir osct_plugin --task captioning)
TARGET=meshed_transformer_small

# Sized for two CPU cores, and chosen on the validation splits. A stage is (updates, batch size, peak rate).
demo_settings() {
  FEATURES=(--extractor patches)
  WARM_START=(1875 32 3e-3)
  BEHAVIOUR=(750 32 4e-3)
  RL=(300 12 3e-4)
}
photo_settings() {
  FEATURES=(--image-size 168)
  WARM_START=(2345 64 3e-3)
  BEHAVIOUR=(1400 64 4e-3)
  RL=(1500 20 2e-4)
}

fail() {
  echo "osct: error: $*" >&2
  exit 2
}

# Sets DATASET, RUN and RECIPE from the arguments, installs, and takes the settings for the dataset.
start() {
  DATASET='' RUN='' RECIPE=default
  while (($#)); do
    case $1 in
      --out) RUN=${2:-} && [[ -n $RUN ]] && shift || fail "--out needs a folder." ;;
      --recipe) RECIPE=${2:-} && [[ $RECIPE =~ ^(default|paper)$ ]] && shift || fail "--recipe is default or paper." ;;
      -h | --help) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit 0 ;;
      -*) fail "Unknown option $1. See $0 --help. For options of osct prepare, run it first with --out RUN/data." ;;
      *) [[ -z $DATASET ]] && DATASET=$1 || fail "Name one dataset, not both $DATASET and $1." ;;
    esac
    shift
  done

  local source=demo
  if [[ -n $DATASET ]]; then
    [[ -e $DATASET ]] || fail "There is no dataset $DATASET. Check the path, or name none for the demo scenes."
    source=$(realpath -- "$DATASET")
    photo_settings
  else
    demo_settings
  fi
  if [[ -z $RUN ]]; then
    RUN=runs/${source##*/}
    [[ $RECIPE == default ]] || RUN+=-$RECIPE
  fi
  # fairseq reads a colon as a separator of paths, and hydra cannot quote these other characters.
  [[ $RUN != *[:\'\\\$]* ]] || fail "fairseq cannot use a path with : ' \\ or \$ in it. Give another --out."

  "$ROOT/scripts/setup.sh"
  export PATH="$ROOT/.venv/bin:$PATH"
  GPUS=${GPUS:-$(python -c 'import torch; print(torch.cuda.device_count())')}

  # Resuming with other inputs would report the earlier run's models as this one's.
  local inputs="$source with the $RECIPE recipe"
  mkdir -p -- "$RUN"
  [[ -s $RUN/inputs.txt ]] || echo "$inputs" >"$RUN/inputs.txt"
  [[ $(<"$RUN/inputs.txt") == "$inputs" ]] || fail "$RUN holds a run of $(<"$RUN/inputs.txt"). Give another --out."
}

# Prints a command as it could be typed, then runs it.
run() {
  printf '\n$%s\n' "$(printf ' %q' "$@")" >&2
  "$@"
}

# stage NAME BATCH_SIZE COMMAND...: trains RUN/NAME, unless that is done, as fairseq would add an update.
stage() {
  local folder=$RUN/$1 batch_size=$2 ranks=$((GPUS > 1 ? GPUS : 1))
  shift
  local settings=${*//"$RUN"\//}
  settings=${settings//"$ROOT"/}
  if [[ -e $folder/finished ]]; then
    [[ $(<"$folder/finished") == "$settings" ]] && return
    fail "$folder was trained with other settings. Delete it and the stages after it, or give another --out."
  fi
  shift

  # fairseq's batch size is each rank's. The total is kept, on as many GPUs as can share it evenly.
  while ((batch_size % ranks)); do ranks=$((ranks - 1)); done
  local shares=(--batch-size $((batch_size / ranks)) --distributed-world-size $ranks)
  [[ $1 == fairseq-train ]] ||
    shares=("dataset.batch_size=${shares[1]}" "distributed_training.distributed_world_size=$ranks")
  mkdir -p -- "$folder"
  run "$@" "${shares[@]}" | tee -a "$folder/train.log" | { grep --line-buffered -E 'train_inner|valid on|osct_plugin\.[a-z]|WARN|ERROR' || true; }
  echo "$settings" >"$folder/finished"
}

# train NAME UPDATES BATCH_SIZE RATE FLAG...: the rate rises for a twentieth of the updates, then falls to 0.
train() {
  local name=$1 updates=$2 batch_size=$3 rate=$4
  shift 4
  stage "$name" "$batch_size" fairseq-train "$RUN/data" "${PLUGIN[@]}" "$@" \
    --optimizer adam --adam-betas 0.9,0.98 --clip-norm 1 --max-update "$updates" \
    --lr "$rate" --lr-scheduler polynomial_decay --warmup-updates $((updates / 20)) --total-num-update "$updates" \
    --best-checkpoint-metric cider --maximize-best-checkpoint-metric --batch-size-valid 100 \
    --validate-interval-updates $((updates / 5)) \
    --save-dir "$RUN/$name" --no-epoch-checkpoints --log-format simple --log-interval 50 --num-workers 0
}

# fine_tune NAME UPDATES BATCH_SIZE RATE FLAG...: continues from the warm start.
fine_tune() {
  train "$@" --arch $TARGET --finetune-from-model "$RUN/xe/checkpoint_best.pt"
}

# report FILE NAME...: decodes the test split greedily with each stage's best checkpoint, and reports on them.
report() {
  local file=$1 name outputs=()
  shift
  for name; do
    outputs+=("$RUN/$name/generate-test.txt")
    run fairseq-generate "$RUN/data" "${PLUGIN[@]}" --path "$RUN/$name/checkpoint_best.pt" \
      --beam 1 --batch-size 100 --num-workers 0 --results-path "$RUN/$name" 2>&1 | { grep -vF '| INFO |' >&2 || true; }
  done
  run osct score --references "$RUN/data" --hypotheses "${outputs[@]}" --examples 4 --out "$RUN/$file"
  run osct report "$RUN" --out "$RUN/report.html"
}
