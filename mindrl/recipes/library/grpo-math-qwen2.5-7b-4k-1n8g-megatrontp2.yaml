# GRPO on maths problems with a final answer.
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: open-r1/DAPO-Math-17k-Processed:en
  eval: HuggingFaceH4/MATH-500:test
  prompt_template: "{prompt}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
  overlong_prompts: drop
rollout:
  engine: vllm
  memory_fraction: 0.5
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 3072
algorithm:
  kl_coef: 0.001
actor:
  parallel: {tp: 2}
  max_tokens_per_micro_batch: 4096
  offload: {gradients: true}
cluster:
  devices: 8
  devices_per_node: 8
run:
  steps: 300
  eval_interval: 20
