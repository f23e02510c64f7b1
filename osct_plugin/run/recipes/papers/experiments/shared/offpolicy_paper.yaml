# Each variant of an ablation is the off-policy paper's recipe, with a few changes. The first is cross-entropy alone.
include: profiles.yaml
helpers:
  autoencoder: --arch gru_autoencoder
rl: --config offpolicy_paper --behaviour-path autoencoder
variants:
  alpha0: --rl-weight 0
profiles:
  small:
    rl: --max-update 100 --validations 1
