# What every experiment starts with: its one argument, DATA, and the settings PROFILE, SEEDS, METRICS and OUT.

source "$(dirname "${BASH_SOURCE[0]}")/stages.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  echo "Usage: [PROFILE=smoke|small|paper|run] [SEEDS='1 2 3'] [METRICS='BLEU-4 ...'] [OUT=FOLDER] $0 DATA"
  echo && usage && exit 0
fi
(($# == 1)) || fail "Name one DATA folder. See $0 --help."
[[ -e $1/manifest.json ]] || fail "$1 is not a DATA folder. Make one with osct prepare."
DATA=$1 SEEDS=${SEEDS:-1} origin=$(realpath -- "$1") ROWS=()
# The DATA folder of a finished `osct train` brings that run's sizes and stages, unless work with others has begun.
parent=$(dirname -- "$DATA")
[[ $DATA -ef $parent/data && -e $parent/run.json && -e $parent/results.json ]] && in_run=yes || in_run=''
[[ -n ${PROFILE:-} || -z $in_run || -e $origin-small ]] || PROFILE=run
PROFILE=${PROFILE:-small}
[[ $PROFILE =~ ^(smoke|small|paper|run)$ ]] || fail "PROFILE is smoke, small, paper or run, not $PROFILE."
[[ $PROFILE != run || -n $in_run ]] || fail "PROFILE=run needs the DATA folder of a finished osct train, as RUN/data."
SEEDS=${SEEDS//,/ }
[[ $SEEDS =~ ^\ *((0|[1-9][0-9]{0,8})(\ +|$))+$ ]] || fail "SEEDS is a list of whole numbers, such as SEEDS='1 2 3'."

# choose SETTING WORD...: makes SETTING an array of the words that the user has named in it, or else of them all.
choose() {
  local setting=$1 named word
  shift
  named=${!setting:-$*}
  for word in ${named//,/ }; do
    [[ " $* " == *" $word "* ]] || fail "$setting has $word, but takes any of: $*."
  done
  read -ra "$setting" <<<"${named//,/ }"
}

choose METRICS BLEU-1 BLEU-2 BLEU-3 BLEU-4 METEOR ROUGE-L
[[ $PROFILE == run ]] && RUN=${OUT:-$parent/experiments} || RUN=${OUT:-$origin-$PROFILE}
# fairseq reads a colon as a separator of paths, and hydra cannot quote these other characters.
[[ $RUN$DATA != *[:\'\\\$]* ]] || fail "fairseq cannot use a path with : ' \\ or \$ in it, as $RUN or $DATA has."
[[ ! -e $RUN/run.json ]] || fail "$RUN belongs to osct train. Name $RUN/data, and leave out OUT, to reuse its stages."

install
GPUS=${GPUS:-$(python -c 'import torch; print(torch.cuda.device_count())')}
# Resuming with other inputs would report the earlier run's models as this one's.
inputs="$origin with the $PROFILE profile"
mkdir -p -- "$RUN"
[[ -s $RUN/inputs.txt ]] || echo "$inputs" >"$RUN/inputs.txt"
[[ $(<"$RUN/inputs.txt") == "$inputs" ]] || fail "$RUN holds a run of $(<"$RUN/inputs.txt"). Give another OUT."
[[ $PROFILE != run ]] || python "$ROOT/scripts/lib/reuse.py" "$parent" "$RUN"

# row STAGE: puts a trained stage in the table.
row() {
  generate "$1"
  ROWS+=("$1")
}

# start_from STAGE ARCH: trains the warm start of the trials that follow, and begins a table with it.
start_from() {
  START=$1 TARGET=$2 ROWS=()
  use_profile
  warm_start
  row "$START"
}

# trial NAME COMMAND ARGUMENT...: a row, for which COMMAND trains a stage NAME-SEED with each seed.
# Experiments that use the same NAME share its stages.
trial() {
  local SEED
  for SEED in $SEEDS; do
    "$2" "$1-$SEED" "${@:3}"
    generate "$1-$SEED"
  done
  ROWS+=("$1")
}

# More cross-entropy. It keeps the warm start's batch size: RL's would show it fewer references than RL learns from.
control() {
  fine_tune "$1" "${RL[0]}" "${WARM_START[1]}" "${RL[2]}" --criterion cross_entropy
}

# summarise TITLE OPTION...: prints the table of the rows, and writes it. lib/summary.py has the options.
summarise() {
  run python "$ROOT/scripts/lib/summary.py" "$DATA" "$RUN" "$1" "${ROWS[@]}" --metrics "${METRICS[@]}" "${@:2}"
}
