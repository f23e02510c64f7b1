# @package _global_
#
# The RL recipe of Guo et al., "Improving Reinforcement Learning Based Image Captioning with Natural Language
# Prior". Each prior_paper_* config adds a model and a prior to it. The authors' code fills the paper's gaps.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: osct_plugin
  log_format: simple

task:
  _name: captioning
  data: ???
  prior_in: sampling

criterion:
  _name: ngram_scst
  samples: 10
  keep_samples: best
  baseline: target_greedy
  policy_temperature: 1.0
  rl_weight: 1.0
  reward_sigma: 6
  reward_without_end_token: true
  prior_gradient: unmasked

dataset:
  required_batch_size_multiple: 1

optimizer:
  _name: adam

lr_scheduler:
  _name: reduce_lr_on_plateau
  lr_shrink: 0.2
  lr_patience: 10

optimization:
  lr: [5e-5]

checkpoint:
  best_checkpoint_metric: cider
  maximize_best_checkpoint_metric: true
  no_epoch_checkpoints: true
  # The paper sets no end. This one allows the rate to fall twice.
  patience: 30
