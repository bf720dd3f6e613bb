agent:
  max_turns: 3
  tools:
  - function: double
    path: tools.py
algorithm:
  samples_per_prompt: 2
cluster:
  device: cpu
  timeout_seconds: 240
data:
  max_prompt_tokens: 2048
  train: train.jsonl
model:
  dtype: float32
  lora:
    rank: 1
    targets:
    - q_proj
    - gate
  path: ./model
rewards:
- function: variety
  path: tools.py
rollout:
  asynchronous: true
  max_new_tokens: 512
  max_staleness: 2
  temperature: 0.7
run:
  dir: run
  keep_checkpoints: 1
  prompts_per_step: 2
  save_every: 1
  steps: 3
trainer:
  eps: 0.001
  lr: 0.001
