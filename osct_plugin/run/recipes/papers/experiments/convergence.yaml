# The language-prior paper's Figure 2: one sample, the best of 10, and the 4-gram prior too.
include: shared/prior_paper.yaml
variants:
  best_of_10: --config shared/prior_paper --prior none --batch-size 50
  4gram: --config prior_paper_att_4gram
