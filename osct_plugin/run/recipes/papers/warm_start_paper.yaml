# @package _group_
#
# The cross-entropy stage before offpolicy_paper. Run it again with model._name=gru_autoencoder for the
# behaviour policy.
#
#   fairseq-hydra-train --config-dir configs --config-name warm_start_paper task.data=DATA checkpoint.save_dir=xe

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
  _name: cross_entropy

dataset:
  batch_size: 20
  required_batch_size_multiple: 1

optimizer:
  _name: adam

lr_scheduler:
  _name: fixed

optimization:
  lr: [4e-4]
  max_epoch: 40

checkpoint:
  best_checkpoint_metric: cider
  maximize_best_checkpoint_metric: true
  no_epoch_checkpoints: true
