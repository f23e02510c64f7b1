# @package _group_
#
#   fairseq-hydra-train --config-dir configs --config-name prior_paper_ed_3gram task.data=DATA \
#     checkpoint.finetune_from_model=xe/checkpoint_best.pt checkpoint.save_dir=rl

defaults: [shared: prior_paper]
model: {_name: show_tell}
task: {prior: ngram, prior_order: 3, prior_min_count: 5}
dataset: {batch_size: 50}
