# DAPO on generated sums, on a laptop's CPU: clip-higher, dynamic sampling, token-mean loss and overlong shaping.
stage: ray_grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sums
  eval: builtin:sums-eval
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 20
reward:
  truncated_reward: soft
  overlong_buffer: 4
  overlong_penalty: 0.5
algorithm:
  clip_low: 0.2
  clip_high: 0.28
  updates_per_step: 2
  dynamic_sampling_rounds: 3
actor:
  optimizer: {lr: 4.0e-6}
cluster:
  devices: 1
run:
  steps: 20
