#!/usr/bin/env bash
# The language-prior paper's Figure 2: stripped CIDEr over training, with one sample, the best of 10, and the 4-gram prior too.
set -euo pipefail
source "$(dirname "$0")/../lib/second_paper.sh"

for model in ed att; do
  start_model $model
  unconstrained sc 1
  unconstrained best_of_10 10
  ngram_prior 4
  summarise "convergence_$model" --columns minutes --plot cider_stripped
done
