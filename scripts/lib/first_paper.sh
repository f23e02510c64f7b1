# The trials that the off-policy paper's experiments share. Each is configs/offpolicy_paper.yaml with a few changes.

source "$(dirname "${BASH_SOURCE[0]}")/experiment.sh"

# The control, alpha0, is the same config with cross-entropy alone.
start_ablation() {
  start_from xe meshed_transformer
  behaviour_policy autoencoder gru_autoencoder
  RL[0]=$ABLATION VALIDATIONS=1
  trial alpha0 first_paper autoencoder rl_weight=0
}

# untruncated RATIO ALPHA BETA [BEHAVIOUR]
untruncated() {
  trial "$1_alpha$2_beta$3${4:+_$4}" first_paper "${4:-autoencoder}" \
    "ratio=$1" truncation=none "rl_weight=$2" "kl_weight=$3"
}

# tris C: with alpha = 0.5 and beta = 0.05. At 0.95 this is the paper's exact recipe.
tris() {
  trial "tris_c$1" first_paper autoencoder "truncate_at=$1"
}
