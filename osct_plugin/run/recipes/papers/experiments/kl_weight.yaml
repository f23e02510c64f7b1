# The off-policy paper's Table 4: beta, the weight of KL control.
include: shared/offpolicy_paper.yaml
variants:
  ris_alpha1_beta0.2: --ratio ris --truncation none --rl-weight 1 --kl-weight 0.2
  ris_alpha1_beta0.1: --ratio ris --truncation none --rl-weight 1 --kl-weight 0.1
  ris_alpha1_beta0.05: --ratio ris --truncation none --rl-weight 1 --kl-weight 0.05
