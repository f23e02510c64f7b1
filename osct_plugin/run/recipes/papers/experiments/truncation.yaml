# The off-policy paper's Table 6: c, the floor of TRIS. At 0.95 this is its exact recipe.
include: shared/offpolicy_paper.yaml
variants:
  tris_c0.96: --truncate-at 0.96
  tris_c0.95: --truncate-at 0.95
  tris_c0.85: --truncate-at 0.85
