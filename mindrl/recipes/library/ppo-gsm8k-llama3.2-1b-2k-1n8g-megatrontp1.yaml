# PPO on GSM8K. The critic starts as the policy with a new head, and learns alone for the first steps.
stage: ray_ppo
model:
  path: meta-llama/Llama-3.2-1B-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  prompt_template: "{prompt}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
rollout:
  engine: vllm
  memory_fraction: 0.4
  prompts_per_step: 256
  samples_per_prompt: 1
  max_new_tokens: 1024
algorithm:
  kl_coef: 0.001
  kl_estimator: k1
  updates_per_step: 4
critic:
  optimizer: {lr: 1.0e-5}
  warmup_steps: 5
cluster:
  devices: 8
  devices_per_node: 8
run:
  steps: 300
  eval_interval: 20
