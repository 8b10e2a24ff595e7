#!/usr/bin/env bash
# PPO on four pools, against its baseline. On hardware, set MODEL to Llama-3.2-1B-Instruct, REWARD_MODEL to a reward
# model with its tokenizer, and BASELINE to a file of your own. Otherwise tiny random Llamas stand in, on CPU.
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
if [[ -n ${MODEL:-} ]]; then
  : "${REWARD_MODEL:?}" "${BASELINE:?}"
  train_config "$@"
else
  export MODEL=$SCRATCH/policy REWARD_MODEL=$SCRATCH/reward
  python -m tests.support.tiny_models "$MODEL" "$REWARD_MODEL"
  # Rates at which 15 steps move the curve, with an epsilon that keeps rounding noise from doing so.
  train_config cluster.device=cpu rollout.max_new_tokens=12 \
    'actor.optimizer={lr: 1.0e-4, eps: 1.0e-4}' 'critic.optimizer={lr: 1.0e-3, eps: 1.0e-4}' "$@"
fi
check_baseline 'max(token_mult_prob_error) < 1.001'
