# DAPO: clip-higher, dynamic sampling, a token-mean loss and overlong shaping, with no KL term.
model:
  path: Qwen/Qwen2.5-32B
data:
  train: open-r1/DAPO-Math-17k-Processed:all
  eval: HuggingFaceH4/aime_2024:train
  prompt_template: "{prompt}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 2048
  overlong_prompts: drop
rollout:
  engine: vllm
  parallel: {tp: 4}
  prompts_per_step: 512
  samples_per_prompt: 16
  max_new_tokens: 20480
  max_sequences: 32
reward:
  truncated_reward: soft
  overlong_buffer: 4096
eval:
  samples_per_prompt: 32
algorithm:
  clip_high: 0.28
  updates_per_step: 16
  dynamic_sampling_rounds: 10
actor:
  parallel: {tp: 8}
  recompute: {granularity: full}
  max_tokens_per_micro_batch: 22528
  optimizer: {warmup_steps: 20, weight_decay: 0.1}
  offload: {gradients: true}
cluster:
  devices: 64
  devices_per_node: 8
run:
  steps: 300
  eval_interval: 10
