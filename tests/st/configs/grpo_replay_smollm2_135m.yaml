# The rollouts are replayed, so that the curve is the same on every machine.
defaults:
  - model: smollm2_135m
  - _self_

stage: ray_grpo
rollout:
  engine: replay
  path: tests/st/data/smollm2_sums_rollouts.jsonl
algorithm:
  kl_coef: 0.04
  entropy_coef: 0.001
  updates_per_step: 2
actor:
  optimizer: {lr: 1.0e-5}
cluster:
  devices: 1
run:
  steps: 3
