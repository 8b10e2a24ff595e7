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
  # At a constant rate, batches this small make the reward wander once it is high.
  optimizer: {lr: 1.0e-5, schedule: linear, decay_steps: 20, min_lr: 1.0e-6}
critic:
  optimizer: {lr: 3.0e-5}
cluster:
  devices: 1
run:
  steps: 30
