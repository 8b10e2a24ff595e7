# GRPO on generated sums: a few minutes on a laptop's CPU.
stage: ray_grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sums
  eval: builtin:sums-eval
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 16
actor:
  # At a constant rate, batches this small make the reward wander once it is high.
  optimizer: {lr: 1.0e-5, schedule: linear, decay_steps: 20, min_lr: 1.0e-6}
cluster:
  devices: 1
run:
  steps: 30
