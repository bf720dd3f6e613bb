# GRPO on word problems that need a calculator: the model calls it, reads the result, and answers.
# It runs on a laptop's CPU:
#   python examples/agent/make_data.py
#   rl-launch train examples/agent/warm_up.yaml && rl-launch train examples/agent/grpo.yaml
model:
  path: ../../runs/agent-warm-up/model  # it has the warm-up's chat template
data:
  train: data/train.jsonl
  eval: data/test.jsonl  # to try other settings, use data/validation.jsonl
agent:
  tools:
    - {path: calculator.py, function: calculate}
  max_turns: 2
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 8
rollout:
  max_new_tokens: 96  # for the whole episode, the tool's result included
trainer:
  lr: 1.0e-5
  decay: linear
run:
  dir: ../../runs/agent
  steps: 12
  prompts_per_step: 8
  eval_every: 4
