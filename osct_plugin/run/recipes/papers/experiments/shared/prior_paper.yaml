# The language-prior paper's Att. Give --model show_tell for its ED.
include: profiles.yaml
model: show_attend_tell
helpers:
  lm: >-
    --task caption_lm --arch lstm_lm --decoder-embed-dim 256 --decoder-hidden-size 256 --decoder-out-embed-dim 256
    --optimizer adam --lr 1e-3 --batch-size 20
variants:
  # Plain self-critical training
  sc: --config shared/prior_paper --prior none --samples 1 --batch-size 50
profiles:
  small:
    rl: --max-update 200 --validations 5
  paper:
    warm_start: --batch-size 50 --lr 5e-5
    # The paper sets no end. Its configs stop when validation has stalled.
    rl: --max-update 0
