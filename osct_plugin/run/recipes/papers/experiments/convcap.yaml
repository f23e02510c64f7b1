# The off-policy paper's Table 8: its recipe on ConvCap. The features stay frozen, and the warm start uses Adam.
include: shared/profiles.yaml
model: convcap
helpers:
  autoencoder: --arch gru_autoencoder
variants:
  control: --criterion cross_entropy
  paper: --config offpolicy_paper --behaviour-path autoencoder
profiles:
  small:
    rl: --max-update 400
  paper:
    warm_start: --max-epoch 30 --lr 5e-5
    rl: --max-epoch 5 --lr 4e-5
