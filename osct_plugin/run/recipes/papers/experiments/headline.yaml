# Compares the methods, all from one warm start.
include: shared/profiles.yaml
helpers:
  autoencoder: --arch gru_autoencoder
variants:
  control: --criterion cross_entropy
  paper: --config offpolicy_paper --behaviour-path autoencoder
  scst: --criterion scst
  offpolicy: --criterion offpolicy_scst
  ngram: --criterion ngram_scst
  scst_equal_time: --criterion scst --minutes offpolicy
profiles:
  small:
    rl: --max-epoch 4
  paper:
    rl: --max-epoch 8 --lr 4e-5 --batch-size 20
