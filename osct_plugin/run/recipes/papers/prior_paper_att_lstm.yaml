# @package _group_
#
# docs/priors.md trains the language model. For the paper's ED row, add model._name=show_tell.
#
#   fairseq-hydra-train --config-dir configs --config-name prior_paper_att_lstm task.data=DATA \
#     task.prior_path=lm/checkpoint_best.pt checkpoint.finetune_from_model=xe/checkpoint_best.pt \
#     checkpoint.save_dir=rl

defaults: [shared: prior_paper]
model: {_name: show_attend_tell}
task: {prior: neural, prior_path: null, prior_threshold: 5e-5}
dataset: {batch_size: 20}
