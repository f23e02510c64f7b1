# @package _group_
#
# The RL recipe of Yan et al., "Off-Policy Self-Critical Training for Transformer in Visual Paragraph
# Generation". Train the target and the auto-encoder with warm_start_paper first.
#
#   fairseq-hydra-train --config-dir configs --config-name offpolicy_paper task.data=DATA \
#     checkpoint.finetune_from_model=xe/checkpoint_best.pt checkpoint.save_dir=offpolicy \
#     criterion.behaviour_path=autoencoder/checkpoint_best.pt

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

model:
  _name: meshed_transformer

criterion:
  _name: offpolicy_scst
  behaviour_path: null
  behaviour_mode: frozen
  samples: 1
  keep_samples: all
  policy_temperature: 1.0
  baseline: target_greedy
  ratio: ris
  ris_lambda: 0.5
  truncation: floor
  truncate_at: 0.95
  weight_scope: sequence
  rl_weight: 0.5
  kl_weight: 0.05
  reward_sigma: 6

dataset:
  batch_size: 20
  required_batch_size_multiple: 1

optimizer:
  _name: adam

lr_scheduler:
  _name: fixed

optimization:
  lr: [4e-5]
  max_epoch: 8

checkpoint:
  best_checkpoint_metric: cider
  maximize_best_checkpoint_metric: true
  no_epoch_checkpoints: true
