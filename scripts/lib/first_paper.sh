# The trials that the first paper's experiments share. Each is configs/offpolicy_paper.yaml with a few changes.

source "$(dirname "${BASH_SOURCE[0]}")/experiment.sh"

start_ablation() {
  start_from xe meshed_transformer
  behaviour_policy autoencoder gru_autoencoder
  trial control control
}

# untruncated RATIO ALPHA BETA [BEHAVIOUR]
untruncated() {
  trial "$1_alpha$2_beta$3${4:+_$4}" first_paper "${4:-autoencoder}" \
    "ratio=$1" truncation=none "rl_weight=$2" "kl_weight=$3"
}

# TRIS with c = 0.95, alpha = 0.5 and beta = 0.05.
exact_recipe() {
  trial paper first_paper autoencoder
}
