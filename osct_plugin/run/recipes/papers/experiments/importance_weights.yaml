# The off-policy paper's Table 3 and Figure 2: IS, RIS and TRIS, with and without KL control.
include: shared/offpolicy_paper.yaml
variants:
  is_alpha0.5_beta0: --ratio is --truncation none --rl-weight 0.5 --kl-weight 0
  is_alpha0.5_beta0.05: --ratio is --truncation none --rl-weight 0.5 --kl-weight 0.05
  ris_alpha0.5_beta0: --ratio ris --truncation none --rl-weight 0.5 --kl-weight 0
  ris_alpha0.5_beta0.05: --ratio ris --truncation none --rl-weight 0.5 --kl-weight 0.05
  tris_c0.95: --truncate-at 0.95
