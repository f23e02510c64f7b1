# The off-policy paper's Tables 1 and 2: two behaviour policies, and the targets that learn from them.
include: shared/offpolicy_paper.yaml
helpers:
  attention: --arch show_attend_tell
variants:
  is_from_attention: --ratio is --truncation none --rl-weight 0.5 --kl-weight 0 --behaviour-path attention
  is_alpha0.5_beta0: --ratio is --truncation none --rl-weight 0.5 --kl-weight 0
