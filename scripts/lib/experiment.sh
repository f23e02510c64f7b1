# What every experiment starts with: its one argument, DATA, and the settings PROFILE, SEEDS and OUT.

source "$(dirname "${BASH_SOURCE[0]}")/stages.sh"

[[ ${1:-} != -h && ${1:-} != --help ]] || { usage && exit 0; }
(($# == 1)) || fail "Name one DATA folder. See $0 --help."
[[ -e $1/manifest.json ]] || fail "$1 is not a DATA folder. Make one with osct prepare."
DATA=$1 PROFILE=${PROFILE:-small} SEEDS=${SEEDS:-1} origin=$(realpath -- "$1")
[[ $PROFILE =~ ^(smoke|small|paper)$ ]] || fail "PROFILE is smoke, small or paper, not $PROFILE."
SEEDS=${SEEDS//,/ }
[[ $SEEDS =~ ^\ *((0|[1-9][0-9]{0,8})(\ +|$))+$ ]] || fail "SEEDS is a list of whole numbers, such as SEEDS='1 2 3'."
RUN=${OUT:-$origin-$PROFILE}
open_run "$origin with the $PROFILE profile" OUT
use_profile "$PROFILE"

# choose_methods METHOD...: sets METHODS to these, or to those of them that the user has named there.
choose_methods() {
  local method
  read -ra METHODS <<<"${METHODS:-$*}"
  for method in "${METHODS[@]}"; do
    [[ " $* " == *" $method "* ]] || fail "METHODS has $method, but takes any of: $*."
  done
}

# A method is a function that trains the stage that it is given, such as scst-1.
for_each_seed() {
  local SEED method
  for SEED in $SEEDS; do
    for method in "${METHODS[@]}"; do
      "$method" "$method-$SEED"
      generate "$method-$SEED"
    done
  done
}

# rl_length_in_time_of FIRST SECOND: how long SECOND, a stage of RL's length, could run in the time that FIRST took.
rl_length_in_time_of() {
  awk -F '"seconds": ' -v size="${RL[0]%e}" -v unit="${RL[0]//[0-9]/}" '
    FNR == 1 { file++ }
    /"kind": "valid"/ { seconds[file] = $2 + 0 }
    END { fits = int(size * seconds[1] / seconds[2] + 0.5); print (fits ? fits : 1) unit }
  ' <(cat "$RUN/$1/history.jsonl") <(cat "$RUN/$2/history.jsonl")
}

# summarise TITLE: prints the table, and writes it and the plot.
summarise() {
  generate xe
  run python "$ROOT/scripts/lib/summary.py" "$DATA" "$RUN" "$1" --seeds $SEEDS --methods "${METHODS[@]}"
}
