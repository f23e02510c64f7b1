# The trials that the language-prior paper's experiments share. Each continues from the warm start, ed or att.

source "$(dirname "${BASH_SOURCE[0]}")/experiment.sh"

# start_model ed|att
start_model() {
  case $1 in
    ed) start_from ed show_tell ;;
    att) start_from att show_attend_tell ;;
  esac
}

# unconstrained NAME SAMPLES: with one sample this is plain self-critical training, and with more the best is kept.
unconstrained() {
  trial "${START}_$1" recipe "prior_paper_${START}_4gram" "criterion.samples=$2" \
    task.prior=none task.prior_order=null task.prior_min_count=null
}

# ngram_prior ORDER
ngram_prior() {
  trial "${START}_$1gram" recipe "prior_paper_${START}_$1gram"
}

lstm_prior() {
  stage lm "${LANGUAGE_MODEL[1]}" fairseq-train "$DATA" --user-dir osct_plugin --task caption_lm --arch lstm_lm \
    --decoder-embed-dim 256 --decoder-hidden-size 256 --decoder-out-embed-dim 256 \
    --optimizer adam --lr "${LANGUAGE_MODEL[2]}" $(length_flag "${LANGUAGE_MODEL[0]}") \
    --save-dir "$RUN/lm" --no-epoch-checkpoints --log-format simple --num-workers 0
  trial "${START}_lstm" recipe prior_paper_att_lstm "task.prior_path='$RUN/lm/checkpoint_best.pt'"
}
