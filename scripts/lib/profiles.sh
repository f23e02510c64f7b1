# Sizes and schedules. A stage is (length, batch size, rate), and its length is in updates or, as 8e, in epochs.
# The first three profiles are for two CPU cores, and were chosen on the validation splits.

# use_profile NAME: sets SIZE, WARM_START, BEHAVIOUR, RL, DECODING and RL_FLAGS for the folder DATA.
use_profile() {
  SIZE=_small DECODING=(--repetition none) RL_FLAGS=(--reward-sigma 6)
  local kind=captions
  if (($(sed -n 's/.*"max_length": \([0-9]*\).*/\1/p' "$DATA/manifest.json") > 50)); then
    kind=paragraphs DECODING=(--repetition ban)
  fi
  case $1/$kind in
    smoke/*) SIZE=_tiny WARM_START=(20 16 3e-3) BEHAVIOUR=(20 16 4e-3) RL=(10 4 3e-4) ;;
    demo/*) WARM_START=(1875 32 3e-3) BEHAVIOUR=(750 32 4e-3) RL=(300 12 3e-4) ;;
    small/captions) WARM_START=(2345 64 3e-3) BEHAVIOUR=(1400 64 4e-3) RL=(1500 20 2e-4) ;;
    small/paragraphs) WARM_START=(1875 16 3e-3) BEHAVIOUR=(1125 16 4e-3) RL=(300 10 2e-4) ;;
    paper/*) SIZE='' WARM_START=(40e 20 4e-4) BEHAVIOUR=(40e 20 4e-4) RL=(8e 20 4e-5) ;;
  esac
}
