#!/usr/bin/env bash
# The language-prior paper's Tables 2 and 4 and Appendix A: ED and Att under each prior, with stripped scores and novelty.
set -euo pipefail
source "$(dirname "$0")/../lib/second_paper.sh"

for model in ed att; do
  start_model $model
  unconstrained sc 1
  ngram_prior 3
  ngram_prior 4
  lstm_prior
  summarise "priors_$model" --stripped --columns novelty allowed_words commonest_endings
done
