# The profiles of scripts/experiments. A stage is [length, batch size, rate, flags...], and its length is in
# updates or, as 8e, in epochs. A paper's config keeps its own batch size and rate.
# `ablation` is the length of the off-policy paper's many variants.

smoke:
  size: _tiny
  warm_start: [20, 16, 3e-3]
  behaviour: [20, 16, 4e-3]
  rl: [10, 4, 3e-4]
  ablation: 10
  language_model: [20, 20, 1e-3]

# For two cores and a dataset like Flickr8k. Batch sizes, rates and flags are those of default.yaml.
small:
  size: _small
  lengths:
    captions: {warm_start: 2345, behaviour: 1400, rl: 1500}
    paragraphs: {warm_start: 1875, behaviour: 1125, rl: 500}
  ablation: 100
  language_model: [2e, 20, 1e-3]
  targets:
    convcap: {warm_start: [1400], rl: [400]}
    show_tell: &recurrent_small {warm_start: [1400], rl: [200]}
    show_attend_tell: *recurrent_small

paper:
  size: ""
  repetition: none
  warm_start: [40e, 20, 4e-4]
  behaviour: [40e, 20, 4e-4]
  rl: [8e, 20, 4e-5]
  ablation: 8e
  language_model: [10e, 20, 1e-3]
  targets:
    convcap: {warm_start: [30e, 20, 5e-5], rl: [5e]}
    # The language-prior paper sets no end. With 0e its configs stop when validation has stalled.
    show_tell: &recurrent_paper {warm_start: [40e, 50, 5e-5], rl: [0e]}
    show_attend_tell: *recurrent_paper
