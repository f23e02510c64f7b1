# The language-prior paper's Tables 2 and 4 and Appendix A: each prior, against plain self-critical training.
include: shared/prior_paper.yaml
variants:
  3gram: --config prior_paper_att_3gram
  4gram: --config prior_paper_att_4gram
  lstm: --config prior_paper_att_lstm --prior-path lm
