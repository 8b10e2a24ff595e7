#!/usr/bin/env bash
# The model learns to call its tool.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
bash shell_scripts/calculator_sums.sh run.dir="$RUN" "$@"
mindrl check "$RUN" 'first(reward/environment/score) < 0.5' 'mean(reward/environment/score[-3:]) >= 0.7' \
  'max(token_mult_prob_error) < 1.01'
