# The off-policy paper's Table 5: alpha, the policy gradient's share of the loss.
include: shared/offpolicy_paper.yaml
variants:
  ris_alpha0.2_beta0.05: --ratio ris --truncation none --rl-weight 0.2 --kl-weight 0.05
  ris_alpha0.5_beta0.05: --ratio ris --truncation none --rl-weight 0.5 --kl-weight 0.05
  ris_alpha0.8_beta0.05: --ratio ris --truncation none --rl-weight 0.8 --kl-weight 0.05
  ris_alpha1_beta0.05: --ratio ris --truncation none --rl-weight 1 --kl-weight 0.05
