#!/usr/bin/env bash
# DAPO learns, and its dynamic sampling comes into play.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
bash shell_scripts/dapo_sums.sh run.dir="$RUN" "$@"
mindrl check "$RUN" 'max(rollout/rounds) > 1' \
  'mean(reward/mean[-5:]) >= 0.7' 'last(eval/accuracy) > first(eval/accuracy)' 'max(token_mult_prob_error) < 1.1'
