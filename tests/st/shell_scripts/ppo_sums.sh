#!/usr/bin/env bash
# The reward rises and the value loss falls.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
bash shell_scripts/ppo_sums.sh run.dir="$RUN" "$@"
mindrl check "$RUN" 'mean(critic/vf_loss[-5:]) < mean(critic/vf_loss[:5])' \
  'mean(reward/mean[-5:]) >= 0.7' 'last(eval/accuracy) > first(eval/accuracy)' 'max(token_mult_prob_error) < 1.1'
