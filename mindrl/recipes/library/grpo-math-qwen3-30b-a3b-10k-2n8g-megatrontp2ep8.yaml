# GRPO on a mixture of experts. Training follows the sampler's routes, and the routers are frozen.
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: open-r1/DAPO-Math-17k-Processed:en
  eval: HuggingFaceH4/aime_2024:train
  max_prompt_tokens: 2048
  overlong_prompts: drop
rollout:
  engine: sglang
  parallel: {tp: 4, ep: 4}
  replay_routes: true
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 8192
algorithm:
  clip_high: 0.28
  updates_per_step: 4
actor:
  parallel: {tp: 2, ep: 8}
  recompute: {granularity: full}
  freeze: [router]
  offload: {gradients: true, optimizer: true}
cluster:
  devices: 16
  devices_per_node: 8
run:
  steps: 400
  eval_interval: 20
