# The stages of the experiments. Each trains on DATA, into a folder of its own in RUN.

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
PLUGIN=(--user-dir osct_plugin --task captioning)
SEED=1 VALIDATIONS=5
# The architecture that RL trains, and the stage that is its warm start.
TARGET=meshed_transformer START=xe

# Sets SIZE, REPETITION, ABLATION and each kind of stage's (length, batch size, rate) for PROFILE, DATA and TARGET.
use_profile() {
  local sizes
  sizes=$(python "$ROOT/scripts/lib/sizes.py" "$DATA" "$PROFILE" "$TARGET")
  eval "$sizes"
}

# stage NAME BATCH_SIZE COMMAND...: trains RUN/NAME, unless that is done.
stage() {
  local folder=$RUN/$1 batch_size=$2 ranks=$((GPUS > 1 ? GPUS : 1)) word settings=''
  shift
  for word; do
    [[ $word == "$DATA" || $word == task.data=* ]] || settings+=" ${word//"$RUN"\//}"
  done
  settings=${settings//"$ROOT"/}
  if [[ -e $folder/finished ]]; then
    [[ $(<"$folder/finished") == "$settings" || $(<"$folder/finished") == reused ]] && return
    fail "$folder was trained with other settings. Delete it and the stages after it, or give another OUT."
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

length_flag() {
  [[ $1 == *e ]] && echo --max-epoch "${1%e}" || echo --max-update "$1"
}

# train NAME LENGTH BATCH_SIZE RATE FLAG...
# Over epochs the rate is fixed, as in the papers. Over updates it rises for a twentieth of them, then falls to 0.
train() {
  local name=$1 length=$2 batch_size=$3 rate=$4 schedule=($(length_flag "$2"))
  shift 4
  [[ $length == *e ]] || schedule+=(
    --adam-betas 0.9,0.98 --clip-norm 1 --save-interval-updates $((length / VALIDATIONS)) --keep-interval-updates 1
    --lr-scheduler polynomial_decay --warmup-updates $((length / 20)) --total-num-update "$length"
  )
  stage "$name" "$batch_size" fairseq-train "$DATA" "${PLUGIN[@]}" "$@" --seed "$SEED" \
    --optimizer adam --lr "$rate" "${schedule[@]}" \
    --best-checkpoint-metric cider --maximize-best-checkpoint-metric --batch-size-valid 100 \
    --save-dir "$RUN/$name" --no-epoch-checkpoints --log-format simple --log-interval 50 --num-workers 0
}

# Its checkpoint carries the repetition rule to all that continues from it.
warm_start() {
  train "$START" "${WARM_START[@]}" --arch "$TARGET$SIZE" --criterion cross_entropy --repetition "$REPETITION"
}

# behaviour_policy NAME ARCH
behaviour_policy() {
  SEED=1 train "$1" "${BEHAVIOUR[@]}" --arch "$2$SIZE" --criterion cross_entropy --repetition "$REPETITION"
}

# fine_tune NAME LENGTH BATCH_SIZE RATE FLAG...: continues from the warm start.
fine_tune() {
  train "$@" --arch "$TARGET$SIZE" --finetune-from-model "$RUN/$START/checkpoint_best.pt"
}

# recipe NAME CONFIG OVERRIDE...: a paper's config, from the warm start. Only its size and length are the profile's.
recipe() {
  local name=$1 config=$2 length=("optimization.max_epoch=${RL[0]%e}")
  shift 2
  [[ ${RL[0]} == *e ]] || length=(
    optimization.max_epoch=0 "optimization.max_update=${RL[0]}"
    "checkpoint.save_interval_updates=$((RL[0] / VALIDATIONS))" checkpoint.keep_interval_updates=1
  )
  stage "$name" "$(sed -n 's/.*batch_size: \([0-9]*\).*/\1/p' "$ROOT/configs/$config.yaml")" \
    fairseq-hydra-train --config-dir "$ROOT/configs" --config-name "$config" \
    "task.data='$DATA'" "model._name=$TARGET$SIZE" "${length[@]}" "common.seed=$SEED" "$@" \
    "checkpoint.finetune_from_model='$RUN/$START/checkpoint_best.pt'" "checkpoint.save_dir='$RUN/$name'" \
    +task.repetition_in=evaluation dataset.batch_size_valid=100 dataset.num_workers=0 \
    "hydra.job_logging.handlers.file.filename='$RUN/$name/hydra.log'"
}

# first_paper NAME BEHAVIOUR SETTING...: each SETTING, such as kl_weight=0, changes the criterion.
first_paper() {
  local settings=("behaviour_path='$RUN/$2/checkpoint_best.pt'" "${@:3}")
  recipe "$1" offpolicy_paper "${settings[@]/#/criterion.}"
}

# generate NAME: decodes the test split greedily with the stage's best checkpoint, unless that is done.
generate() {
  local folder=$RUN/$1
  [[ $folder/generate-test.txt -nt $folder/finished ]] && return
  run fairseq-generate "$DATA" "${PLUGIN[@]}" --path "$folder/checkpoint_best.pt" --beam 1 --batch-size 100 \
    --num-workers 0 --results-path "$folder/partial" 2>&1 | { grep -vF '| INFO |' >&2 || true; }
  mv -- "$folder/partial/generate-test.txt" "$folder/"
  rmdir -- "$folder/partial"
}
