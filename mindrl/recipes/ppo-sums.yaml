# PPO on generated sums, on a laptop's CPU. The critic starts as the policy with a new head.
stage: ray_ppo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sums
  eval: builtin:sums-eval
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 16
algorithm:
  kl_coef: 0.01
  kl_estimator: k1
actor:
  optimizer: {lr: 1.0e-5}
critic:
  optimizer: {lr: 1.0e-4}
cluster:
  devices: 1
run:
  steps: 30
