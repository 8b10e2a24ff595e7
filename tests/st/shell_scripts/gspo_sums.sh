#!/usr/bin/env bash
# The quickstart with GSPO, whose clip range is far narrower than a token-wise one.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
bash shell_scripts/quickstart.sh run.dir="$RUN" algorithm.policy_loss=gspo algorithm.updates_per_step=2 \
  algorithm.clip_low=3e-4 algorithm.clip_high=4e-4 algorithm.loss_aggregation=seq-mean-token-mean "$@"
mindrl check "$RUN" 'max(actor/clip_fraction) > 0' \
  'mean(reward/mean[-5:]) >= 0.7' 'last(eval/accuracy) > first(eval/accuracy)' 'max(token_mult_prob_error) < 1.1'
