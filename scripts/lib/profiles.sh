# Sizes and schedules. A stage is (length, batch size, rate), and its length is in updates or, as 8e, in epochs.
# All but the paper profile are for two CPU cores. A paper's config keeps its own batch size and rate.

# Sets them for PROFILE, DATA and TARGET. ABLATION is the length of the first paper's many variants.
use_profile() {
  local kind=captions decay=(--weight-decay 0.1)
  SIZE=_small ABLATION=100 LANGUAGE_MODEL=(2e 20 1e-3) DECODING=(--repetition none)
  if (($(sed -n 's/.*"max_length": \([0-9]*\).*/\1/p' "$DATA/manifest.json") > 50)); then
    kind=paragraphs DECODING=(--repetition ban)
  fi
  case $PROFILE/$kind in
    smoke/*) SIZE=_tiny WARM_START=(20 16 3e-3) BEHAVIOUR=(20 16 4e-3) RL=(10 4 3e-4) ABLATION=10 LANGUAGE_MODEL[0]=20 ;;
    demo/*) WARM_START=(1875 16 1e-3 --dropout 0) BEHAVIOUR=(1000 16 4e-3) RL=(200 12 3e-4) ;;
    small/captions) WARM_START=(2345 64 3e-3 "${decay[@]}") BEHAVIOUR=(1400 64 4e-3) RL=(1500 20 3e-4) ;;
    small/paragraphs) WARM_START=(1875 16 3e-3 "${decay[@]}") BEHAVIOUR=(1125 16 4e-3) RL=(500 10 2e-4) ;;
    paper/*)
      SIZE='' WARM_START=(40e 20 4e-4) BEHAVIOUR=(40e 20 4e-4) RL=(8e 20 4e-5) LANGUAGE_MODEL[0]=10e
      ABLATION=8e DECODING=(--repetition none)
      ;;
  esac
  case $PROFILE/$TARGET in
    small/convcap) WARM_START[0]=1400 RL[0]=400 ;;
    small/show_*) WARM_START[0]=1400 RL[0]=200 ;;
    paper/convcap) WARM_START=(30e 20 5e-5) RL[0]=5e ;;
    # The second paper sets no end. With 0e its configs stop when validation has stalled.
    paper/show_*) WARM_START=(40e 50 5e-5) RL[0]=0e ;;
  esac
}
