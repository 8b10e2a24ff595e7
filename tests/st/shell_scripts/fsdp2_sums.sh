#!/usr/bin/env bash
# Sampled curves differ from machine to machine, so thresholds judge this run.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
bash shell_scripts/fsdp2_sums.sh run.dir="$RUN" "$@"
mindrl check "$RUN" 'first(reward/mean) < 0.4' \
  'mean(reward/mean[-5:]) >= 0.7' 'last(eval/accuracy) > first(eval/accuracy)' 'max(token_mult_prob_error) < 1.1'
