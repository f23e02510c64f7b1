# What the experiments share. `smoke` only shows that one works. `small` suits two cores and a dataset like
# Flickr8k. `paper` has the papers' sizes and schedules, and needs a GPU.
model: meshed_transformer
beam: 1
profiles:
  smoke:
    size: tiny
    warm_start: --max-update 20
    behaviour: --max-update 20
    prior: --max-update 20
    rl: --max-update 10
  small:
    size: small
    prior: --max-epoch 2
  paper:
    size: full
    warm_start: --config warm_start_paper
    behaviour: --config warm_start_paper
    prior: --max-epoch 10
