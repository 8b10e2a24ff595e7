#!/usr/bin/env bash
# GRPO on saved rollouts, against its baseline.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
train_config "$@"
check_baseline 'first(token_mult_prob_error) < 1.001'
