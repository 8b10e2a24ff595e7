# GRPO on 256 Ascend A3 devices. The TP ranks are given to the experts, so that each holds 8 whole ones.
model:
  path: deepseek-ai/DeepSeek-V3
data:
  train: open-r1/DAPO-Math-17k-Processed:en
  eval: HuggingFaceH4/MATH-500:test
  prompt_template: "{prompt}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 8192
  overlong_prompts: drop
rollout:
  engine: vllm
  parallel: {tp: 4, ep: 64}
  memory_fraction: 0.7
  prompts_per_step: 384
  samples_per_prompt: 16
  max_new_tokens: 2048
  max_sequences: 96
algorithm:
  kl_coef: 0.001
actor:
  parallel: {tp: 4, pp: 8, layers: [7, 7, 8, 8, 8, 8, 8, 7], ep: 32}
  max_tokens_per_micro_batch: 10240
  recompute: {granularity: full}
  optimizer: {betas: [0.9, 0.95], swap_optimizer: true}
  offload: {parameters: true, gradients: true}
reference:
  max_tokens_per_micro_batch: 10240
  offload: {parameters: true}
cluster:
  device: npu
  hardware: a3
  devices: 256
  devices_per_node: 16
  # In MiB. Sending 96 sequences' tokens to their experts takes 180, and 128 take 239. The default is 200.
  env: {HCCL_BUFFSIZE: 256}
run:
  steps: 300
  eval_interval: 20
  save_interval: 100
