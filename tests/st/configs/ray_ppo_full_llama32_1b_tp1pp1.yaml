# The shape of MindSpeed-LLM's PPO test: a pool for each role, sampling apart from training, and greedy rollouts.
stage: ray_ppo
model:
  path: ${oc.env:MODEL}
  dtype: float32
data:
  train: ${oc.env:DATA,builtin:sums}
  max_prompt_tokens: 256
  shuffle: false
rollout:
  devices: 1
  prompts_per_step: 8
  samples_per_prompt: 1
  max_new_tokens: 53
  temperature: 0
reward:
  verifiers: []
algorithm:
  gamma: 1.0
  lam: 0.95
  kl_coef: 0.05
  kl_estimator: k1
  entropy_coef: 0.001
  updates_per_step: 2
actor:
  optimizer: {lr: 1.0e-7, clip_grad: 10000.0}
reference:
  devices: 1
critic:
  path: ${reward_model.path}
  devices: 1
  optimizer: {lr: 1.0e-7, clip_grad: 10000.0}
reward_model:
  path: ${oc.env:REWARD_MODEL}
  devices: 1
cluster:
  devices: 5
run:
  steps: 15
