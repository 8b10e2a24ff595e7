# GRPO with adapters, on a model that full training would need 7 GB for.
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: builtin:sums
  eval: builtin:sums-eval
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 12
actor:
  lora: {rank: 8, alpha: 16}
  optimizer: {lr: 3.0e-4, schedule: linear, decay_steps: 12, min_lr: 3.0e-5}
cluster:
  devices: 1
run:
  steps: 12
