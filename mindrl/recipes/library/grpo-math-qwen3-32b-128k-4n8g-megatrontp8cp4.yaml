# GRPO at 128k tokens, four times the context that the model was trained at.
model:
  path: Qwen/Qwen3-32B
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  train: open-r1/DAPO-Math-17k-Processed:en
  eval: HuggingFaceH4/aime_2024:train
  max_prompt_tokens: 2048
  overlong_prompts: drop
rollout:
  engine: vllm
  timeout: 14400
  parallel: {tp: 8}
  prompts_per_step: 16
  samples_per_prompt: 8
  max_new_tokens: 129024
  max_sequences: 8
actor:
  parallel: {tp: 8, cp: 4}
  recompute: {granularity: full}
  max_tokens_per_micro_batch: 131072
  offload: {gradients: true, optimizer: true}
cluster:
  devices: 32
  devices_per_node: 8
run:
  steps: 100
  eval_interval: 20
