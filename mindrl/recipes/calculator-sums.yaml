# GRPO over several turns: the model may call a calculator before it answers.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:sums
  # This model's chat template has no place for tools, and the model is small, so the prompt shows a call.
  prompt_template: |-
    Answer with a tool call only, like these.
    What is 7 + 8?
    <tool_call>{"name": "calculator", "arguments": {"expression": "7 + 8"}}</tool_call>
    What is 31 + 4?
    <tool_call>{"name": "calculator", "arguments": {"expression": "31 + 4"}}</tool_call>
    {prompt}
rollout:
  prompts_per_step: 2
  samples_per_prompt: 8
  max_new_tokens: 64
  environment: {name: calculator, max_turns: 2, options: {call_reward: 1.0}}
actor:
  optimizer: {lr: 1.0e-5}
cluster:
  devices: 1
run:
  steps: 12
